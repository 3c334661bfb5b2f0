"""Steps of a few tokens of one sequence, as drafts make them."""

from dataclasses import replace

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from kit.cases import CACHE_TYPES, F16, HEADS, PLAIN, PUBLISHED, WIDE_HEADS, tiny, with_cache
from kit.drafting import drafters, serve
from kit.judges import agrees_with_reference, all_fired, same_bits
from kit.trials import Trial, across, prompt

INVARIANT = {"GGML_FLASHRT_INVARIANT": "1"}
BROKEN_PROMISE = "GGML_FLASHRT_INVARIANT cannot hold"
WIDTHS = (1, 2, 3, 5, 16, 128)
STEADY = {
    "dense": PLAIN["llama"],
    "experts": PUBLISHED["qwen3-30b-q4km"],
    "hybrid": PUBLISHED["qwen35-35b"],
    "hybrid-q4_0": with_cache(PUBLISHED["qwen35-27b-fp8"], *CACHE_TYPES["q4_0"]),
    "mamba": PUBLISHED["nemotron-30b"],
}


@pytest.mark.gpu
@pytest.mark.parametrize("types", [(F16, F16), *CACHE_TYPES.values()], ids=["f16", *CACHE_TYPES])
def test_attention_has_no_bad_value(runner, verdict, types):
    steps = [prompt(1300, keep=False), prompt(4), prompt(7), across(range(2), 3)]
    cases = WIDE_HEADS | {name: HEADS[name] for name in ("flint", "groups-of-3", "groups-of-12", "ungrouped")}
    trials = [Trial(name, with_cache(case, *types), steps) for name, case in cases.items()]
    for trial, ours in zip(trials, runner.flashrt(trials, REFERENCE_ON), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, ["b_attn"]))
    verdict.conclude()


@pytest.mark.gpu
def test_more_splits_than_one_launch_joins(runner, verdict):
    """Heads of 512 have a split for every 64 cells here, and a launch joins 256."""
    trial = Trial("16,500 cells", WIDE_HEADS["256-and-512"], [*[prompt(1650, keep=False)] * 10, prompt(4)])
    (ours,) = runner.flashrt([trial], REFERENCE_ON | INVARIANT)
    if verdict.finished(trial.name, ours):
        verdict.add(trial.name, agrees_with_reference(ours, ["b_attn"]))
    verdict.conclude()


def in_steps_of(width, tokens=384):
    return [prompt(min(width, tokens - first)) for first in range(0, tokens, width)]


@pytest.mark.gpu
@pytest.mark.parametrize("case", STEADY.values(), ids=STEADY)
def test_the_invariant_level_has_the_same_bits_at_each_width(runner, verdict, case):
    trials = [Trial(f"width {width}", case, in_steps_of(width)) for width in WIDTHS]
    company = Trial("among two others", case, [across(range(3), 4)] * 96)
    *outcomes, together = runner.flashrt([*trials, company], INVARIANT)
    for trial, ours in zip(trials, outcomes, strict=True):
        if verdict.finished(trial.name, outcomes[0], ours):
            verdict.add(trial.name, same_bits(outcomes[0].rows, ours.rows))
            verdict.add(trial.name, all_fired(ours, ["b_attn"]))
            verdict.add(trial.name, [line for line in ours.log.splitlines() if BROKEN_PROMISE in line])
    if verdict.finished(company.name, outcomes[0], together):
        own = together.rows.reshape(96, 3, 4, -1)[:, 0].reshape(384, -1)
        verdict.add(company.name, same_bits(outcomes[0].rows, own))
    verdict.conclude()


@pytest.mark.gpu
def test_a_product_that_stock_runs_is_said_to_break_the_promise(runner):
    case = replace(PLAIN["llama"], preset=tiny("llama", head_type="F16"))
    (ours,) = runner.flashrt([Trial("F16 head", case, [prompt(1)])], INVARIANT)
    assert f"{BROKEN_PROMISE}, since stock runs a MUL_MAT" in ours.log


SERVED = {
    "dense": (STEADY["dense"].preset, []),
    "experts": (STEADY["experts"].preset, []),
    "hybrid-q8_0": (replace(STEADY["hybrid"].preset, draft_block=True), ["-ctk", "q8_0", "-ctv", "q8_0"]),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "cache"), SERVED.values(), ids=SERVED)
def test_drafts_do_not_change_what_the_server_answers_at_the_invariant_level(host, model_file, preset, cache):
    model = model_file(preset)
    plain = serve(host, host.flashrt, model, cache, INVARIANT)
    assert BROKEN_PROMISE not in plain.log and not plain.drafted
    for name, flags in drafters(model).items():
        if name != "mtp" or preset.draft_block:
            drafted = serve(host, host.flashrt, model, [*cache, *flags], INVARIANT)
            assert drafted.drafted > drafted.accepted >= (name != "mtp"), name
            assert [tokens for tokens, _ in drafted.answers] == [tokens for tokens, _ in plain.answers], name
            assert drafted.answers == plain.answers, f"{name}: the probabilities differ"


@pytest.mark.gpu
def test_the_server_says_before_it_listens_that_the_promise_is_broken(host, model_file):
    log = serve(host, host.flashrt, model_file(tiny("llama", head_type="F16")), [], INVARIANT, n_predict=1).log
    assert BROKEN_PROMISE in log.partition("listening on")[0]


@pytest.mark.parametrize("case", STEADY.values(), ids=STEADY)
def test_the_invariant_level_takes_the_same_windows_at_each_width(match, monkeypatch, case):
    monkeypatch.setenv("GGML_FLASHRT_INVARIANT", "1")
    first, *others = (
        [found.window for found in match(case, width).matches if found.window != "rows"] for width in WIDTHS
    )
    assert "b_attn" in first
    assert all(window.startswith("b_") for window in first)
    assert all(windows == first for windows in others)
