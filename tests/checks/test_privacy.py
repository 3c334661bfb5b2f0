import socket
from pathlib import Path

import pytest

from ggml_flashrt.checks.privacy import Privacy


@pytest.fixture
def privacy(monkeypatch: pytest.MonkeyPatch) -> Privacy:
    monkeypatch.setenv("HOME", "/home/maria")
    monkeypatch.setenv("LOGNAME", "mr")
    monkeypatch.setattr(socket, "gethostname", lambda: "rig7.acme.example")
    return Privacy([Path("my plans/a.gguf")])


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/opt/acme/src/mmq.cu:123: CUDA error", "mmq.cu:123: CUDA error"),
        ("cannot open 'my plans/a.gguf' or ../b/c.", "cannot open 'a.gguf' or c."),
        ("no room in /home/maria, says MR@rig7", "no room in <hidden>, says <hidden>@<hidden>"),
        ("rig7.acme.example: maria_q4.gguf", "<hidden>: <hidden>_q4.gguf"),
        ("http://wiki.acme.example/a and 192.0.2.7:50052", "<hidden> and <hidden>"),
        ("mrope gave 3/4 of 90 tok/s with driver 580.178.04",) * 2,
    ],
)
def test_a_message_keeps_only_what_explains_it(privacy: Privacy, text: str, shared: str) -> None:
    assert privacy.text(text) == shared


@pytest.mark.parametrize(
    ("name", "value", "shared"),
    [
        ("LD_LIBRARY_PATH", "/srv/big plans/lib:/opt/x/lib64", "lib:lib64"),
        ("LLAMA_ARG_RPC", "node2.acme.example:50052,[2001:db8::1]:50052", "<hidden>,<hidden>"),
        ("CUDA_VISIBLE_DEVICES", "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6,1", "<hidden>,1"),
        ("HF_TOKEN", "hf_abc", "<hidden>"),
        ("GGML_CUDA_PDL", "0", "0"),
        ("/etc/llama.cpp/config.ini", "sha256:0123abcd", "sha256:0123abcd"),
    ],
)
def test_a_variable_keeps_only_what_steers_the_result(privacy: Privacy, name: str, value: str, shared: str) -> None:
    assert privacy.variables({name: value}) == {name: shared}
