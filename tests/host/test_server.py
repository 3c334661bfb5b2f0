import os
from pathlib import Path

import pytest

from ggml_flashrt.errors import UserError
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
