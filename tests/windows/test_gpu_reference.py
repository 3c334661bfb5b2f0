"""Batched and prefill windows agree with the reference in doubles."""

from dataclasses import replace

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from kit.cases import CACHE_TYPES, GROUPS, HEADS, PLAIN, PUBLISHED, WIDE_HEADS, with_cache
from kit.judges import agrees_with_reference
from kit.trials import Trial, across, prompt

pytestmark = pytest.mark.gpu

# Only a window's first calls in a context are checked, so each form of a window gets one batch.
PREFILL_THEN_DECODE = [across(range(9), 15), across(range(9))]
LARGEST_BATCH = [prompt(127)]
DRAFTS = [across(range(2), 4)]
CACHED = {
    f"{name} with {kind}": replace(with_cache(case, *types), excused=("p_attn",))
    for name, case in (WIDE_HEADS | {"flint": HEADS["flint"]}).items()
    for kind, types in CACHE_TYPES.items()
}
RUNS = {name: (cases, {}) for name, cases in GROUPS.items()} | {
    name: ({name: it}, {}) for name, it in PUBLISHED.items()
}
RUNS |= {"caches": (CACHED, {}), "no-pdl": (PLAIN, {"GGML_CUDA_PDL": "0"})}


@pytest.mark.parametrize(("cases", "variables"), RUNS.values(), ids=RUNS)
def test_no_value_is_bad(runner, verdict, due, cases, variables):
    trials, windows = [], []
    for name, case in cases.items():
        trials += [
            Trial(f"{name} at 135 and 9", case, PREFILL_THEN_DECODE),
            Trial(f"{name} at 127", case, LARGEST_BATCH),
            Trial(f"{name} at 2 x 4", case, DRAFTS),
        ]
        windows += [due(case, "p_", "b_", attention=True), due(case, "b_"), due(case, "b_", attention=True)]
    for trial, expected, ours in zip(trials, windows, runner.flashrt(trials, REFERENCE_ON | variables), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, expected, trial.case.worst))
    verdict.conclude()


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("name", WIDE_HEADS)
def test_prefill_attention_over_wide_heads(runner, verdict, hopper, name, unified):
    """The last batch has an odd number of tiles, some behind the sliding window."""
    steps = [across(range(2), 100), prompt(1200, keep=False), prompt(333)]
    (ours,) = runner.flashrt(
        [Trial(name, replace(WIDE_HEADS[name], context={"kv_unified": unified}), steps)], REFERENCE_ON
    )
    if verdict.finished(name, ours):
        verdict.add(name, agrees_with_reference(ours, ["p_attn"]))


@pytest.mark.parametrize("snapshots", [0, 3])
@pytest.mark.parametrize("name", ["qwen35-35b", "nemotron-30b"])
def test_a_recurrent_prefill_in_chunks(runner, verdict, name, snapshots):
    """The second batch starts from a state, and has a short chunk. Each snapshot has a chunk of its own."""
    case = replace(PUBLISHED[name], context={"n_rs_seq": snapshots})
    trials = [
        Trial("one sequence", case, [prompt(512), prompt(203)]),
        Trial("three sequences", case, [across(range(3), 48), across(range(3), 50)]),
    ]
    for trial, ours in zip(trials, runner.flashrt(trials, REFERENCE_ON), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, ["p_recurrent"]))
    verdict.conclude()
