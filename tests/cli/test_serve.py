import json
import re
import socket
import subprocess
from http.client import HTTPConnection
from pathlib import Path

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.port import DEFAULT_PORT, require_free_port
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.serving.defaults import UBATCH_VARIABLE, default_flags


def test_serve_becomes_llama_server_on_loopback(host, command_line, tiny_model):
    # -mg starts like -m, and must reach the server whole.
    command = command_line("ggml-flashrt", "serve", "-m", tiny_model("llama"), "-mg", 0, "--port", 0, "-c", 512)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            address = next(found for line in server.stdout if (found := re.search(r"listening on http://(\S+)", line)))
            assert address[1].startswith("127.0.0.1:")
            assert Path(f"/proc/{server.pid}/exe").resolve() == host.flashrt / "llama-server"
            client = HTTPConnection(address[1], timeout=120)
            request = {"prompt": "Hello", "n_predict": 4, "ignore_eos": True, "temperature": 0}
            client.request("POST", "/completion", json.dumps(request))
            assert json.load(client.getresponse())["tokens_predicted"] == 4
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_a_port_in_use_gets_one_line_before_any_build(run, tiny_model, empty_cache):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        done = run("ggml-flashrt", "serve", "-m", tiny_model("llama"), "--port", port)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert f"port {port} on 127.0.0.1 is in use" in done.stderr
    assert not list(empty_cache.glob("*"))


def test_the_port_is_read_as_the_server_reads_it():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = {"LLAMA_ARG_PORT": str(holder.getsockname()[1])}
        for flags in (["--port", "0"], ["--reuse-port"], ["--host", "llama.sock"]):
            require_free_port(flags, taken)
        with pytest.raises(UserError, match="in use"):
            require_free_port(["--host", "llama.sock, 127.0.0.1"], taken)
    with pytest.raises(UserError, match="not a port"):
        require_free_port(["--port", "70000"], {})


def test_the_default_port_is_the_hosts(host):
    usage = subprocess.run([host.stock / "llama-server", "--help"], capture_output=True, text=True).stdout
    assert f"port to listen (default: {DEFAULT_PORT})" in usage
    assert f"(env: {UBATCH_VARIABLE})" in usage


def test_experts_on_hopper_get_a_larger_ubatch_unless_the_user_chose_one(tiny_model):
    experts, dense = (check_model(tiny_model(name)) for name in ("flint", "llama"))
    assert default_flags(experts, True, ["-c", "4096"], {}) == ["-ub", "2048"]
    assert default_flags(experts, True, ["--ubatch-size", "256"], {}) == []
    assert default_flags(experts, True, [], {UBATCH_VARIABLE: "256"}) == []
    assert default_flags(experts, False, [], {}) == default_flags(dense, True, [], {}) == []


def test_a_required_gpu_that_is_missing_gets_one_line_before_any_build(run, empty_cache):
    done = run("ggml-flashrt", "serve", "--require-gpu", "--port", 0, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "a GPU is required" in done.stderr
    assert not list(empty_cache.glob("*"))
