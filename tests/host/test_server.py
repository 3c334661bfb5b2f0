import os
from pathlib import Path

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.host import server as servers
from ggml_flashrt.host.server import request_json, running_server


def test_a_server_answers_inside_the_block_and_leaves_its_log(host, tiny_model):
    flags = ["-m", tiny_model("llama"), "-c", "512", "-t", "1"]
    with running_server(host.stock, flags, os.environ | {"LLAMA_ARG_ALIAS": "planted"}) as server:
        assert request_json(f"{server.url}/v1/models")["data"][0]["id"] == "planted"
        with pytest.raises(UserError, match=r"answered 400 .*context size"):
            request_json(f"{server.url}/completion", {"prompt": [5] * 600})
        assert Path(f"/proc/{server.pid}/exe").resolve() == host.stock / "llama-server"
    assert "cleaning up before exit" in server.log and server.status == 0


def test_a_bad_flag_is_named(host):
    with pytest.raises(UserError, match=r"did not start: .*--no-such"), running_server(host.stock, ["--no-such"], {}):
        pass


def test_a_server_that_never_listens_is_given_up(tmp_path, write_program):
    write_program(tmp_path / "llama-server", "import signal; signal.pause()")
    with pytest.raises(UserError, match="not ready within 0 s"), running_server(tmp_path, [], os.environ, 0):
        pass


# Answers the health check, and then runs the lines that follow it.
STAND_IN = """
import os, signal, time
from http.server import BaseHTTPRequestHandler, HTTPServer

class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

signal.signal(signal.SIGTERM, signal.SIG_IGN)
with HTTPServer(("127.0.0.1", 0), Health) as server:
    print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.handle_request()
"""
HEEDS_SIGTERM = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n"


@pytest.fixture
def stopped(tmp_path, write_program):
    """A function that starts and stops the stand-in with these lines."""

    def stop(lines):
        write_program(tmp_path / "llama-server", STAND_IN + lines)
        with running_server(tmp_path, [], os.environ) as server:
            pass
        return server

    return stop


def test_a_server_is_not_signalled_while_it_finishes_its_work(stopped, monkeypatch):
    monkeypatch.setattr(servers, "REST_SECONDS", 600)
    server = stopped(f"while time.process_time() < 0.5: pass\n{HEEDS_SIGTERM}time.sleep(600)")
    assert (server.status, server.hung) == (0, False)


def test_a_server_that_never_rests_is_still_asked_to_stop(stopped):
    server = stopped(f"{HEEDS_SIGTERM}while True: pass")
    assert (server.status, server.hung) == (0, False)


def test_a_server_that_does_not_stop_is_killed_and_the_error_says_so(stopped, monkeypatch):
    monkeypatch.setattr(servers, "STOP_SECONDS", 0.1)
    server = stopped("time.sleep(600)")
    assert not Path(f"/proc/{server.pid}").exists()
    with pytest.raises(UserError, match=r"ended badly: it was still running 0\.1 s after SIGTERM, and was killed"):
        server.require_clean_exit()
