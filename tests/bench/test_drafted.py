"""Drafted rounds on real CPU servers, and with faults planted in their answers."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from ggml_flashrt.bench.served.client import Run
from ggml_flashrt.bench.served.drafts import draft_sweep, ngram_drafter
from ggml_flashrt.bench.served.legs import LegResult, choose_legs, run_legs
from ggml_flashrt.bench.served.loads import PERIOD
from ggml_flashrt.bench.served.report import format_sweep, report_sweep
from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.cli.served import drafted_bench
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import Rig

SWEEP = draft_sweep(ngram_drafter(3), [140], generated=81, requests=1, flags=["-t", "1"])
(LOAD,) = SWEEP.loads
ON_GPU = Rig(SimpleNamespace(devices=["a made-up GPU"]), {})


@pytest.fixture(scope="module")
def results(host: Builds, tiny_model: Callable) -> list[LegResult]:
    rig = Rig(host, {"GGML_FLASHRT_NO_BATCHED": "1"})
    return run_legs(rig, tiny_model("llama"), SWEEP, choose_legs(rig, None))


def changed(result: LegResult, **fields: float) -> LegResult:
    return replace(result, runs={LOAD: Run([replace(reply, **fields) for reply in result.runs[LOAD].replies], 1.0)})


def test_random_weights_repeat_the_passage_and_accept_its_ngrams(results: list[LegResult]) -> None:
    for result in results:
        (reply,) = result.runs[LOAD].replies
        assert (len(set(reply.tokens)), reply.tokens[PERIOD:]) == (PERIOD, reply.tokens[:-PERIOD])
        assert (reply.rounds, reply.drafted, reply.accepted) == (20, 60, 60)


def test_rounds_are_counted_apart_from_the_tokens_that_they_give(results: list[LegResult]) -> None:
    stock, ours = {"seconds": 3.0}, {"seconds": 2.0, "drafted": 64, "accepted": 58}
    legs = [
        changed(leg, first_token_seconds=1.0, **own) for leg, own in zip(results, (stock, ours, stock), strict=True)
    ]
    table = format_sweep(report_sweep(ON_GPU, SWEEP, legs, None)).replace(" ", "")
    assert "|rounds,asecond|10.0|22.0|10.0|2.20x|faster|" in table
    assert "|draftsaccepted,%|100.0|90.6|100.0|||" in table
    assert "|decodewithn-grams,tok/s|40.0|80.0|40.0|2.00x|faster|" in table


@pytest.mark.parametrize(
    ("fault", "problem"), [({"drafted": 0, "accepted": 0}, "with no draft"), ({"accepted": 30}, "rejected drafts")]
)
def test_a_leg_that_does_other_work_gets_no_speedup(results: list[LegResult], fault: dict, problem: str) -> None:
    text = format_sweep(report_sweep(ON_GPU, SWEEP, [results[0], changed(results[1], **fault), results[2]], None))
    assert problem in text and "speedup" not in text


def test_a_preset_drafts_by_mtp_and_by_a_model(
    run: Callable, host: Builds, tiny_model: Callable, tmp_path: Path
) -> None:
    words = "--preset qwen35-27b-q4km-tiny --layers 2 --mtp --drafts 2 --depths 128 -n 6 --requests 1 -ctk q8_0"
    places = {CACHE_VARIABLE: tmp_path, PREBUILT_VARIABLE: host.root, "CUDA_VISIBLE_DEVICES": ""}
    files = ("-md", tiny_model("llama"), "--json", tmp_path / "out.json")
    done = run("drafted_bench.py", *words.split(), *files, "--", "-t", 1, **places)
    assert done.returncode == 0, done.stdout + done.stderr
    sweeps = json.loads((tmp_path / "out.json").read_text())["sweeps"]
    assert [sweep["name"] for sweep in sweeps] == ["drafts by MTP", "drafts by a draft model"]
    for sweep in sweeps:
        rounds, accepted, decode = (figure["legs"] for figure in sweep["loads"][0]["figures"])
        assert (rounds, accepted) == (pytest.approx(decode), [0, 0, 0])
        assert "-ctk q8_0" in " ".join(sweep["flags"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "nothing would draft"),
        ("--mtp", "no draft block"),
        ("-md absent.gguf", "cannot read absent.gguf"),
        ("--ngrams -n 4", "give -n 5"),
        ("--ngrams --depths 100", "128"),
        ("--ngrams --depths 9000", "context of 8,192"),
        ("--ngrams --preset llama-tiny", "without -m"),
    ],
)
@pytest.mark.usefixtures("empty_cache")
def test_bad_input_is_refused_before_the_build(tiny_model: Callable, words: str, cause: str) -> None:
    done = CliRunner().invoke(drafted_bench, ["-m", str(tiny_model("llama")), *words.split()])
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr
