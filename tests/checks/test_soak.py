"""The soak on the real CPU server, and on a mock server with planted faults."""

import json
import os
from collections import Counter
from itertools import islice

import pytest

from ggml_flashrt.checks.soak.memory import Gauge
from ggml_flashrt.checks.soak.traffic import Traffic, read_corpus, rounds
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import request_json, running_server
from ggml_flashrt.host.tools import prepend_path
from ggml_flashrt.models.synth import synthesize
from kit.drafting import SMALL_HYBRID, drafters

pytest.importorskip("openai", reason="a bundle does not carry the OpenAI client")

SHORT = ("--seconds", 1, "--clients", 2, "--longest", 64, "-n", 16)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A function that puts an nvidia-smi on the PATH, from the shell commands for its two queries."""

    def write(of_processes, of_gpus=":"):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\ncase $1 in *compute-apps*) {of_processes};; *) {of_gpus};; esac\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", prepend_path("PATH", program.parent)["PATH"])

    return write


@pytest.fixture
def soak(run, faulty, tiny_model, tmp_path, mock_server, nvidia_smi):
    """A function that soaks the mock server on a made-up GPU. Its keywords are the mock's plan."""
    mock_server(faulty.flashrt, tmp_path / "plan.json")
    nvidia_smi(f"cat '{tmp_path}/plan.memory'")

    def run_soak(*words, **plan):
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        return run("soak.py", "-m", tiny_model("llama"), *SHORT, "--json", tmp_path / "out.json", *words)

    return run_soak


def test_the_real_server_passes_with_every_kind_of_request(run, tiny_model, tmp_path):
    words = ("-m", tiny_model("qwen3moe"), *SHORT, "--json", tmp_path / "out.json", "--", "-t", 1)
    done = run("soak.py", *words, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Device memory was not checked." in done.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["format"], report["memory"], report["soak"]["failures"]) == ("ggml-flashrt/soak", None, [])
    assert set(report["soak"]["requests"]) == {"fresh", "follow-up", "cancelled"}
    assert 0 < report["soak"]["cached_tokens"] < report["soak"]["prompt_tokens"]


@pytest.mark.parametrize("drafter", ["mtp", "model"])
def test_the_real_server_passes_with_drafts_on_a_hybrid_with_a_quantized_cache(run, tmp_path, drafter):
    model = tmp_path / "model.gguf"
    synthesize(SMALL_HYBRID, model)
    flags = (*drafters(model)[drafter], "-ctk", "q8_0", "-ctv", "q8_0", "-t", 1)
    words = ("-m", model, *SHORT, "--require-drafts", "--json", tmp_path / "out.json", "--", *flags)
    done = run("soak.py", *words, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0 and " accepted." in done.stdout, done.stdout + done.stderr
    tally = json.loads((tmp_path / "out.json").read_text())["soak"]
    assert tally["drafted_tokens"] > tally["accepted_tokens"] >= (drafter == "model")


def test_a_server_that_should_draft_and_does_not_fails(soak):
    done = soak("--require-drafts")
    assert done.returncode == 1 and "the server drafted no token" in done.stdout


def test_a_sound_mock_passes_and_the_counts_are_those_that_it_saw(soak, tmp_path):
    done = soak()
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["memory"] == {"of": "the server", "warm_up_peak": 500, "peak": 500, "end": 500}
    seen = (tmp_path / "plan.requests").read_text().splitlines()
    assert len(seen) == sum(sum(report[phase]["requests"].values()) for phase in ("warm_up", "soak"))


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("error", "got InternalServerError"),
        ("short", "tokens, not"),
        ("cut", "stream ended before its last event"),
        ("break", "stream got APIError: planted"),
        ("stall", "did not end within 2 s"),
        ("die", "the server ended badly: CUDA error: planted (status 9)"),
        ("teardown", "the server ended badly"),
        ("forget", "the prompt cache was never reused"),
        ("leak", "device memory grew by"),
    ],
)
def test_a_planted_fault_fails(soak, tmp_path, fault, problem):
    done = soak("--timeout", 2 if fault == "stall" else 60, fault=fault, at=0 if fault == "forget" else 9)
    assert done.returncode == 1, done.stdout + done.stderr
    assert problem in done.stdout and "Traceback" not in done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["passed"] is False


def test_slack_allows_growth(soak):
    assert soak("--slack", 100_000, fault="leak").returncode == 0


def test_a_context_that_is_too_small_is_bad_input(soak):
    done = soak("--longest", 5000)
    assert done.returncode == 2 and "smaller --longest" in done.stderr


def test_traffic_is_mixed_and_follows_from_the_seed():
    def plan(seed, client):
        return list(islice(rounds(Traffic(2, 4096, 128, seed), "abcdefghijk", client), 50))

    assert plan(0, 0) == plan(0, 0) and plan(0, 1) != plan(0, 0) != plan(1, 0)
    first = plan(0, 0)[0][0]
    assert (len(first.prompt), first.generated) == (4096, 128)
    for followed, follow_up, cancelled, _fresh in plan(0, 0):
        assert follow_up.prompt.startswith(followed.prompt) and follow_up.chat == followed.chat
        assert cancelled.stream and 0 <= cancelled.cancel_after < cancelled.generated // 4
    requests = [request for each in plan(0, 0) for request in each]
    assert len(Counter((request.chat, request.stream, request.temperature) for request in requests)) == 8
    assert {len(request.prompt).bit_length() for request in requests} == set(range(2, 14))


def test_any_passage_has_about_as_many_tokens_as_pieces(host, tiny_model):
    """A longer one would fill its slot, and its answer would end early."""
    environment = Rig(host).environment(host.flashrt, {})
    with running_server(host.flashrt, ["-m", tiny_model("llama"), "-c", "256"], environment) as server:
        corpus = read_corpus(server.url)
        passages = ("".join(corpus[start : start + 2048]) for start in range(0, len(corpus) - 2048, 2048))
        sizes = [len(request_json(f"{server.url}/tokenize", {"content": text})["tokens"]) for text in passages]
    assert len(sizes) > 20 and all(abs(size - 2048) <= 32 for size in sizes), sizes


def test_the_gauge_reads_the_servers_rows_or_else_the_whole_gpus(nvidia_smi):
    nvidia_smi(r"printf '7, 100\n8, 5000\n7, 20\n'")
    gauge = Gauge(7)
    assert gauge.read() == 120
    nvidia_smi("echo '7, [N/A]'", r"printf '0, 300\n1, 40\n'")
    assert (gauge.read(), Gauge(7).read()) == (None, 340)
    with pytest.raises(UserError, match="stopped reporting"):
        gauge.summarize([120], [])


@pytest.mark.parametrize(("later", "growth"), [([100] * 8 + [130, 110], 0), (range(105, 155, 5), 35)])
def test_a_passing_peak_is_no_growth_and_a_rising_floor_is(nvidia_smi, later, growth):
    nvidia_smi("echo '7, 100'")
    assert Gauge(7).summarize([90, 110, 100], later).growth == growth


def test_memory_that_cannot_be_read_does_not_pass(nvidia_smi, monkeypatch):
    for failing in (":", "exit 9"):
        nvidia_smi(failing)
        with pytest.raises(UserError, match="--no-memory"):
            Gauge(7)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(UserError, match="not on the PATH"):
        Gauge(7)
