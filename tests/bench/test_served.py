"""The served benchmark on real CPU servers, and with faults planted in their answers."""

import json
from dataclasses import replace
from types import SimpleNamespace

import click
import pytest

from ggml_flashrt.bench.served.client import Run
from ggml_flashrt.bench.served.legs import choose_legs, run_legs
from ggml_flashrt.bench.served.loads import client_sweep, length_sweep
from ggml_flashrt.bench.served.prompts import make_prompts
from ggml_flashrt.bench.served.report import format_sweep, report_sweep
from ggml_flashrt.bench.served.verdict import RATE, TIME, judge
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import request_json, running_server

SWEEP = length_sweep([24], generated=4, warmups=1, requests=2, flags=["-t", "1"])
(LOAD,) = SWEEP.loads
EXACT = {"GGML_FLASHRT_NO_BATCHED": "1"}
SHORT = "--lengths 16,40 --requests 2 --warmups 1 --clients 3 --client-length 16 --rounds 1 -n 4"


def on_gpu(settings):
    return Rig(SimpleNamespace(devices=["a made-up GPU"]), settings)


@pytest.fixture(scope="module")
def results(host, tiny_model):
    rig = Rig(host, EXACT)
    return run_legs(rig, tiny_model("llama"), SWEEP, choose_legs(rig, None))


def planted(results, leg, **fields):
    """`results` with the last reply of one leg changed."""
    *others, last = results[leg].runs[LOAD].replies
    changed = replace(results[leg], runs={LOAD: Run([*others, replace(last, **fields)], 1.0)})
    return [*results[:leg], changed, *results[leg + 1 :]]


@pytest.fixture
def builds_with(host, tmp_path, write_program):
    """A function that gives builds whose FlashRT server is a script, in which `real` is the real one."""

    def make(body):
        builds = Builds(tmp_path)
        builds.stock.symlink_to(host.stock)
        write_program(builds.flashrt / "llama-server", f"real = {str(host.flashrt / 'llama-server')!r}\n{body}")
        for library in host.flashrt.glob("*.so*"):
            (builds.flashrt / library.name).symlink_to(library)
        return builds

    return make


def test_with_no_gpu_both_sweeps_pass_and_claim_no_speedup(run, tiny_model, tmp_path):
    words = ("-m", tiny_model("flint"), *SHORT.split(), "--json", tmp_path / "out.json", "--", "-t", 1)
    done = run("served_bench.py", *words, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no speedup to report" in done.stdout and "verdict" not in done.stdout
    lengths, clients = json.loads((tmp_path / "out.json").read_text())["sweeps"]
    assert lengths["legs"] == ["stock", "FlashRT", "stock"]
    assert [(row["load"]["length"], row["equal_tokens"]) for row in lengths["loads"]] == [(16, 2), (40, 2)]
    assert clients["flags"][-4:] == ["-np", "3", "-t", "1"]
    figures = [figure for row in lengths["loads"] + clients["loads"] for figure in row["figures"]]
    assert len(figures) == 15 and all(figure["speedup"] is None and min(figure["legs"]) > 0 for figure in figures)


def test_a_server_that_computes_something_else_fails(run, builds_with, tiny_model):
    builds = builds_with("os.execv(real, [real, *sys.argv[1:], '--logit-bias', '1000+100'])")
    words = ("-m", tiny_model("llama"), *SHORT.split(), "--sweep", "lengths", "--", "-t", 1)
    done = run("served_bench.py", *words, CUDA_VISIBLE_DEVICES="", **{PREBUILT_VARIABLE: builds.root})
    assert done.returncode == 1, done.stdout + done.stderr
    assert "greedy tokens differ between the legs in 2 of 2" in done.stdout


def test_a_later_failure_keeps_a_finished_sweep(run, builds_with, tiny_model, tmp_path):
    builds = builds_with("sys.exit('error: planted') if '-np' in sys.argv else os.execv(real, [real, *sys.argv[1:]])")
    words = ("-m", tiny_model("llama"), *SHORT.split(), "--json", tmp_path / "out.json", "--", "-t", 1)
    done = run("served_bench.py", *words, CUDA_VISIBLE_DEVICES="", **{PREBUILT_VARIABLE: builds.root})
    assert done.returncode == 1, done.stdout + done.stderr
    assert [sweep["name"] for sweep in json.loads((tmp_path / "out.json.partial").read_text())["sweeps"]] == ["lengths"]


DIES_AT_SHUTDOWN = """
import signal, subprocess
server = subprocess.Popen([real, *sys.argv[1:]])
signal.signal(signal.SIGTERM, lambda *_: server.kill())
server.wait()
sys.exit("error: planted")
"""


@pytest.mark.parametrize("body", ["sys.exit('error: planted')", DIES_AT_SHUTDOWN], ids=["start", "shutdown"])
def test_a_candidate_that_dies_is_a_failed_gate(builds_with, tiny_model, body):
    rig = Rig(builds_with(body))
    with pytest.raises(click.ClickException, match=r"leg 2 \(FlashRT\) failed.*planted") as caught:
        run_legs(rig, tiny_model("llama"), SWEEP, choose_legs(rig, None))
    assert caught.value.exit_code == 1


@pytest.mark.parametrize(
    ("settings", "leg", "fault", "problem"),
    [
        ({}, 1, {"prompt_n": 23}, "leg 2 (FlashRT) reported prompt_n 23, not 24"),
        ({}, 2, {"predicted_n": 3}, "leg 3 (stock) reported predicted_n 3, not 4"),
        (EXACT, 1, {"tokens": [7]}, "differ between the legs in 1 of 2"),
        (EXACT, 1, {"text": "planted"}, "differ between the legs in 1 of 2"),
        ({}, 2, {"tokens": [7]}, "differ between the outer legs in 1 of 2"),
    ],
)
def test_a_wrong_answer_is_a_problem_and_gets_no_speedup(results, settings, leg, fault, problem):
    assert "speedup" in format_sweep(report_sweep(on_gpu(settings), SWEEP, results, None))
    text = format_sweep(report_sweep(on_gpu(settings), SWEEP, planted(results, leg, **fault), None))
    assert problem in text and "speedup" not in text


@pytest.mark.parametrize("settings", [{}, EXACT | {"FRT_ATTNDEC": "1"}])
def test_other_levels_only_count_the_candidates_tokens(results, settings):
    report = report_sweep(on_gpu(settings), SWEEP, planted(results, 1, tokens=[7]), None)
    assert (report.problems, report.loads[0].equal_tokens) == ([], 1)


def test_figures_follow_from_the_replies(results):
    def leg(result, scale):
        times = {"first_token_seconds": scale, "seconds": 2.5 * scale, "prefill_rate": 30 / scale}
        replies = [replace(reply, **times) for reply in result.runs[LOAD].replies]
        return replace(result, runs={LOAD: Run(replies, 5 * scale)})

    def table(*scales):
        return format_sweep(report_sweep(on_gpu({}), SWEEP, list(map(leg, results, scales)), None)).replace(" ", "")

    steady = table(1, 0.25, 1)
    assert "|firsttoken,ms|1,000.0|250.0|1,000.0|4.00x|faster|" in steady
    assert "|decode,tok/s|2.0|8.0|2.0|4.00x|faster|" in steady
    assert "|output,tok/s|1.6|6.4|1.6|4.00x|faster|" in steady
    assert table(1, 0.9, 1.3).count("inconclusive") == 5


@pytest.mark.parametrize(
    ("legs", "unit", "in_middle", "speedup", "verdict"),
    [
        ((99, 80, 101), RATE, True, 0.8, "slower"),
        ((99, 80, 101), RATE, False, 1.25, "faster"),
        ((99, 80, 101), TIME, False, 0.8, "slower"),
        ((90, 110, 110), RATE, True, 1.1, "inconclusive"),
    ],
)
def test_verdicts(legs, unit, in_middle, speedup, verdict):
    assert judge(legs, unit, in_middle) == (pytest.approx(speedup), verdict)


def test_a_window_is_judged_on_off_on_and_must_fire(host, results):
    legs = choose_legs(Rig(host), "qkv")
    assert [leg.switches for leg in legs] == [{}, {"GGML_FLASHRT_NO_QKV": "1"}, {}]
    assert {leg.build for leg in legs} == {host.flashrt}
    assert "qkv never fired" in report_sweep(on_gpu({}), SWEEP, results, "qkv").problems[0]


def test_long_prompts_get_fewer_requests_and_clients_get_a_slot_each():
    loads = length_sweep([1000, 8000, 100_000], 128, 15, 20, []).loads
    assert [(load.warmups, load.requests) for load in loads] == [(15, 20), (7, 10), (1, 3)]
    assert client_sweep([8, 32], 1000, 128, 3, []).flags[-4:] == ("-c", str(32 * 1280), "-np", "32")


def test_prompts_are_distinct_code_and_chat(host, tiny_model):
    (load,) = length_sweep([300], 4, 1, 3, []).loads
    with running_server(
        host.stock, ["-m", tiny_model("llama"), "-c", "512"], Rig(host).environment(host.stock, {})
    ) as server:
        prompts = make_prompts(server.url, [load])[load]
        texts = [request_json(f"{server.url}/detokenize", {"tokens": prompt})["content"] for prompt in prompts]
    assert [len(prompt) for prompt in prompts] == [300] * 4 and len(set(texts)) == 4
    assert ["to a new programmer" in text for text in texts] == [False, True, False, True]
