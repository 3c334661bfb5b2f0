"""With GGML_FLASHRT_AS, Hopper takes the kernels and the limits of another GPU."""

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.doctor.cards import find_card
from ggml_flashrt.host.rig import MMA_PREFILL
from kit.cases import CACHE_TYPES, PLAIN, PUBLISHED, WIDE_HEADS, with_cache
from kit.formats import SIZES, VALUES, windows_due
from kit.judges import agrees_with_reference, all_fired, same_bits
from kit.trials import Trial, across, prompt

CARDS = {"80": "A100", "89": "RTX 4090", "120": "RTX 5090"}
CASES = PLAIN | PUBLISHED | {"qwen35-35b with q4_0": with_cache(PUBLISHED["qwen35-35b"], *CACHE_TYPES["q4_0"])}


@pytest.fixture(params=CARDS)
def variables(request, host, hopper):
    if request.param != "120" and not (host.flashrt / "libggml-flashrt-sm80.so").exists():
        pytest.skip("needs a build made with --cmake GGML_FLASHRT_SM80_TWIN=ON")
    return {"GGML_FLASHRT_AS": request.param}


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("tokens", [1, 512])
def test_the_matchers_take_what_they_would_on_that_card(match, monkeypatch, arch, tokens):
    def windows(**gpu):
        return [found.window for found in match(PUBLISHED["gemma4-26b"], tokens, **gpu).matches]

    own, there = windows(), windows(gpu=find_card(CARDS[arch]).gpu)
    monkeypatch.setenv("GGML_FLASHRT_AS", arch)
    assert windows() == there and (there == own) == (tokens == 1)


@pytest.mark.gpu
def test_one_token_has_stocks_bits(runner, verdict, due, variables):
    trials = [Trial(name, case, [prompt(1)] * 6) for name, case in CASES.items()]
    for trial, stock, ours in zip(trials, *runner.both(trials, trials, variables), strict=True):
        if verdict.finished(trial.name, stock, ours):
            verdict.add(trial.name, same_bits(stock.rows, ours.rows))
            verdict.add(trial.name, all_fired(ours, [name for name in due(trial.case, "") if name != "attn"]))
    verdict.conclude()


@pytest.mark.gpu
def test_a_batch_has_no_bad_value(runner, verdict, due, variables):
    trials = [Trial(name, case, [across(range(9)), prompt(5)]) for name, case in CASES.items()]
    for trial, ours in zip(trials, runner.flashrt(trials, REFERENCE_ON | variables), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, due(trial.case, "b_")))
    verdict.conclude()


@pytest.mark.gpu
def test_heads_of_512_keep_their_attention(runner, verdict, variables):
    """K and V then take turns in shared memory. After 600 tokens a split has several tiles."""
    wide = WIDE_HEADS["256-and-512"]
    cases = {"f16": wide} | {kind: with_cache(wide, *CACHE_TYPES[kind]) for kind in ("q8_0", "bf16")}
    lone = [Trial(name, case, [prompt(600, keep=False), *[prompt(1)] * 4]) for name, case in cases.items()]
    exact = variables | {"GGML_FLASHRT_NO_BATCHED": "1", "GGML_CUDA_DISABLE_GRAPHS": "1"}
    for trial, stock, ours in zip(lone, *runner.both(lone, lone, exact), strict=True):
        if verdict.finished(trial.name, stock, ours):
            verdict.add(trial.name, same_bits(stock.rows, ours.rows))
            assert ours.fired["attn"] == 4 * wide.preset.layers
    drafts = [
        Trial(name, case, [across(range(2), 300, keep=False), across(range(2), 2)]) for name, case in cases.items()
    ]
    for trial, ours in zip(drafts, runner.flashrt(drafts, REFERENCE_ON | variables), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, ["b_attn"]))
            assert ours.fired["b_attn"] == wide.preset.layers
    verdict.conclude()


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [SIZES, VALUES], ids=["sizes", "values"])
def test_prefill_on_mma_sync_has_no_bad_value(runner, verdict, variables, cases):
    """300 tokens make several whole tiles of columns and a short one."""
    trials = [Trial(name, case, [prompt(300)]) for name, case in cases.items() if windows_due(case, 300)]
    for trial, ours in zip(trials, runner.flashrt(trials, REFERENCE_ON | variables | {MMA_PREFILL: "1"}), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, windows_due(trial.case, 300), trial.case.worst))
    verdict.conclude()


@pytest.mark.gpu
@pytest.mark.parametrize("value", ["75", "ada"])
def test_another_value_is_refused(runner, value):
    _, log = runner.work(
        runner.builds.flashrt, [Trial("llama", PLAIN["llama"], [prompt(1)])], {"GGML_FLASHRT_AS": value}
    )
    assert "GGML_FLASHRT_AS takes 80, 89 or 120" in log
