"""The patched server's pause after its first long prompt, and `serve --fp8-first-prompt`, which calibrates in it."""

import os
import re
import shlex
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from ggml_flashrt.calibration import store
from ggml_flashrt.calibration.calibrator import Calibrator
from ggml_flashrt.host.rig import ON_FIRST_PROMPT
from ggml_flashrt.host.server import open_request, request_json, running_server

LONG = list(range(300, 429))
AS_ON_HOPPER = """
from ggml_flashrt.cli.main import main
from ggml_flashrt.host.builds import Builds
Builds.on_hopper = True
main()
"""


def request(prompt, count=4, **fields):
    greedy = {"ignore_eos": True, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    return {"prompt": prompt, "n_predict": count, **greedy, **fields}


def answer(server, prompt):
    return request_json(f"{server.url}/completion", request(prompt))["tokens"]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Gate:
    """A command that notes its input, and then waits to be let through."""

    def __init__(self, folder):
        self.seen, self.reached, self.opened = (folder / name for name in ("seen", "reached", "opened"))
        linger = "for i in $(seq 2400); do [ -e opened ] && break; sleep 0.05; done"
        self.command = f"cd {shlex.quote(str(folder))}; cat >>seen; touch reached; {linger}"


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path)
    yield made
    made.opened.touch()


@pytest.fixture
def hooked(host, tiny_model):
    def start(command, family="llama", *flags):
        line = ["-m", tiny_model(family), "-c", "2048", "-t", "1", *flags]
        return running_server(host.flashrt, line, os.environ | {ON_FIRST_PROMPT: command})

    return start


@pytest.mark.parametrize("setup", ["llama", "qwen35-35b --spec-type ngram-mod -ctk q8_0 -ctv q8_0"])
def test_the_command_gets_one_long_prompt_while_the_model_is_unloaded_and_requests_wait(hooked, gate, setup):
    with hooked(gate.command, *setup.split()) as server, ThreadPoolExecutor(1) as client:
        maps = Path(f"/proc/{server.pid}/maps")
        answer(server, LONG[:-1])
        assert ".gguf" in maps.read_text()
        before = answer(server, LONG)
        until(gate.reached.exists)
        assert ".gguf" not in maps.read_text()
        assert request_json(f"{server.url}/health") == {"status": "ok"}
        waiting = client.submit(answer, server, LONG)
        assert wait([waiting], 0.5).not_done
        gate.opened.touch()
        assert waiting.result() == before == answer(server, LONG)
    assert [int(line) for line in gate.seen.read_text().split()] == LONG
    assert server.status == 0 and server.log.count("server is entering sleeping state") == 1


def test_an_answer_under_way_is_finished_first(hooked, gate):
    with hooked(gate.command) as server:
        with open_request(f"{server.url}/completion", request([5], 600, stream=True)) as stream:
            stream.readline()
            answer(server, LONG)
            assert b'"tokens_predicted":600' in stream.read()
        until(gate.reached.exists)
        gate.opened.touch()
    assert server.status == 0


def test_it_goes_on_after_a_command_that_fails(hooked):
    with hooked("exit 3") as server:
        before = answer(server, LONG)
        until(lambda: "the command for the first prompt failed" in server.log)
        assert answer(server, LONG) == before


def test_a_signal_in_the_pause_stops_it_after_the_command(hooked, gate):
    with hooked(gate.command) as server:
        answer(server, LONG)
        until(gate.reached.exists)
        os.kill(server.pid, signal.SIGTERM)
        gate.opened.touch()
        ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
        until(lambda: os.waitid(os.P_PID, server.pid, ended))
    assert server.status == 0


def test_serve_calibrates_on_the_prompt_once(host, started, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv(store.FOLDER_VARIABLE, str(tmp_path / "scales"))
    model = shutil.copy(tiny_model("llama"), tmp_path / "it's a $(model).gguf")
    calibrator = Calibrator(model, 64)
    built_in = calibrator.calibrate()
    flags = ["serve", "--no-self-check", "--fp8-first-prompt", "-m", model, "--port", "0", "-c", "512", "-ub", "64"]
    with started([sys.executable, "-c", AS_ON_HOPPER, *flags]) as server:
        assert "will pause once" in server.log
        server.tokens(prompt=LONG)
        until(lambda: store.read(calibrator.path) != built_in)
        assert len(server.tokens(prompt=LONG)) == 4
    assert store.read(calibrator.path).key.samples == 3
    with started([sys.executable, "-c", AS_ON_HOPPER, *flags]) as server:
        assert "is not from the built-in prompt, so it stays" in server.log


@pytest.mark.gpu
def test_fp8_windows_run_before_and_after_the_pause(hopper, serve, tiny_model, tmp_path):
    def fp8_launches(server):
        counts = re.findall(r'window="f_denseffn"} (\d+)', server.ask("/metrics"))
        return sum(map(int, counts))

    flags = ["--fp8-first-prompt", "-m", tiny_model("llama"), "--port", 0, "-c", 1024, "--metrics"]
    with serve(*flags, **{store.FOLDER_VARIABLE: tmp_path / "scales"}) as server:
        (path,) = (tmp_path / "scales").glob("*.json")
        built_in = store.read(path)
        server.tokens(prompt=LONG * 2)
        until(lambda: store.read(path) != built_in)
        server.tokens(prompt=[5])
        before = fp8_launches(server)
        server.tokens(prompt=LONG * 2)
        assert 0 < before < fp8_launches(server)
    assert store.read(path).activation_scales != built_in.activation_scales
