import json
import re
import subprocess
from http.client import HTTPConnection
from pathlib import Path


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
        finally:
            server.kill()
