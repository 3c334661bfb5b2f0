"""A signal that ends a command leaves no temporary file and no server."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ggml_flashrt.host.process import python_path

COMMAND = """
import os, sys, click
from pathlib import Path
from ggml_flashrt.cli.entry import run
from ggml_flashrt.files import atomic_output
from ggml_flashrt.host.server import running_server

@click.command()
def work():
    with atomic_output(Path("out")), running_server(Path(BUILD), FLAGS, os.environ) as server:
        try:
            print(server.pid, flush=True)
            input()
        finally:
            os.kill(os.getpid(), 1)  # the shell passes the terminal's SIGHUP on
            Path("cleaned").touch()

run(work)
"""


@pytest.mark.parametrize(
    ("number", "wrapper", "status", "files"),
    [
        (signal.SIGHUP, [], 129, ["cleaned"]),
        (signal.SIGTERM, [], 143, ["cleaned"]),
        (signal.SIGHUP, ["nohup"], 0, ["cleaned", "out"]),
    ],
)
def test_nothing_is_left_behind(host, tiny_model, tmp_path, number, wrapper, status, files):
    code = f"BUILD, FLAGS = {str(host.stock)!r}, {['-m', str(tiny_model('llama')), '-c', '256', '-t', '1']}\n{COMMAND}"
    with subprocess.Popen(
        ["env", "--default-signal=HUP", *wrapper, sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | python_path(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        server = int(process.stdout.readline())
        process.send_signal(number)
        process.communicate(b"\n")
    left = Path(f"/proc/{server}").exists()
    if left:
        os.kill(server, signal.SIGKILL)
    assert (process.returncode, sorted(path.name for path in tmp_path.iterdir()), left) == (status, files, False)
