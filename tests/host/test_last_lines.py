"""The host's programs print through a thread, and must not exit before it has caught up."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(params=["stock", "flashrt"])
def output(request, host, compile_library, tmp_path):
    slow_log = compile_library(Path(__file__).with_name("slow_log.c"), tmp_path / "slow_log.so")

    def run(program, *arguments):
        command = [getattr(host, request.param) / program, "-t", "1", *arguments]
        done = subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(slow_log)}, capture_output=True, text=True)
        return done.stdout + done.stderr

    return run


def test_the_last_result_is_printed(output, tiny_model):
    sizes = ["-c", "256", "-npp", "2", "-ntg", "1", "-npl", "1,2,3"]
    assert "|    3 |      9 |" in output("llama-batched-bench", "-m", tiny_model("llama"), *sizes)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("llama-batched-bench", "failed to load model"),
        ("llama-imatrix", "failed to init"),
        ("llama-perplexity", "unable to load model"),
        ("llama-server", "exiting due to model loading error"),
    ],
)
def test_the_last_error_is_printed(output, tmp_path, program, message):
    (tmp_path / "text").write_text("text")
    more = ["--host", "127.0.0.1", "--port", "0"] if program == "llama-server" else []
    more += ["-f", tmp_path / "text"] if program == "llama-imatrix" else []
    assert message in output(program, "-m", tmp_path / "no model", *more)
