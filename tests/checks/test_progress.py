"""A check that is stopped, or fails in a later part, keeps the parts that it had finished."""

import json

import pytest

from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.results.stored import read_speeds

# Stands in for a time limit that ends the check while one of its programs runs.
STOP = "os.kill(os.getppid(), {signal})"


@pytest.fixture
def stopped(run, tmp_path):
    """A function that runs a check which does not reach its end. It returns the process and what was kept."""

    def run_check(program, *arguments, **variables):
        done = run(program, *arguments, "--json", tmp_path / "out.json", **variables)
        assert done.returncode != 0
        assert not (tmp_path / "out.json").exists()
        assert "out.json.partial" in done.stderr
        return done, json.loads((tmp_path / "out.json.partial").read_text())

    return run_check


@pytest.mark.parametrize("fault", ["sys.exit('error: planted')", STOP.format(signal=15), STOP.format(signal=9)])
def test_throughput_keeps_a_finished_sweep(stopped, gpu, tiny_model, write_program, tmp_path, fault):
    write_program(gpu.flashrt / "llama-bench", fault)
    done, kept = stopped("batched_bench.py", "-m", tiny_model("llama"), "--sweep", "batched", "--sweep", "depth")
    assert "2.50x" in done.stdout
    assert [command[0] for command in kept["commands"]] == ["llama-batched-bench"]
    speeds = read_speeds(tmp_path / "out.json.partial")
    assert [row.speedup for row in speeds.rows] == [2.5] * 10
    assert speeds.subject == "llama-tiny.gguf (random weights) on Made-up GPU"


def test_compare_keeps_identity_and_a_finished_sweep(stopped, gpu, tiny_model, write_program, tmp_path):
    write_program(gpu.stock / "llama-batched-bench", STOP.format(signal=15))
    done, kept = stopped(
        "ggml-flashrt", "compare", "--quick", "-m", tiny_model("llama"), "--report", tmp_path / "r.html"
    )
    assert "2.50x" in done.stdout
    assert (len(kept["rows"]), {len(case["problems"]) for case in kept["cases"]}) == (5, {0})


def test_identity_keeps_a_finished_model(stopped, host, tiny_model, tmp_path):
    unknown = tmp_path / "unknown.gguf"
    unknown.write_bytes(tiny_model("llama").read_bytes().replace(b"llama", b"lamma", 1))
    models = ("-m", tiny_model("llama"), "-m", unknown)
    _, kept = stopped("logit_identity.py", *models, "--case", "decode", "--positions", 4)
    assert [case["equal_positions"] for case in kept["cases"]] == [4]


def test_the_gates_keep_their_verdicts(stopped, host, tmp_path):
    words = ("qualify", "--e2e", "--family", "llama", "--goldens", tmp_path)
    _, kept = stopped("ggml-flashrt", *words, **{PREBUILT_VARIABLE: host.root})
    assert kept["problems"] == {"pins": [], "manifest llama": [], "e2e host patches": []}
