"""With the exact windows, every logit has stock's bits."""

from dataclasses import replace

import pytest

from kit.cases import (
    CACHE_TYPES,
    F16,
    GROUPS,
    HEADS,
    MANY_EXPERTS,
    PLAIN,
    PUBLISHED,
    WIDE_HEADS,
    switched_off,
    with_cache,
)
from kit.judges import all_fired, same_bits
from kit.trials import Trial, across, prompt

pytestmark = pytest.mark.gpu

# The host runs the first step directly, captures the second as a CUDA graph, and replays the rest.
DECODE = [prompt(1)] * 12
# The prefill grows the scratch under a captured graph. It goes to other sequences, as it does not have stock's bits.
AROUND_PREFILL = [*DECODE, prompt(600, 1, keep=False), *DECODE, *[across((1, 2), keep=False)] * 3, *DECODE]


@pytest.fixture
def compare(runner, verdict, due):
    def compare_trials(trials, variables=None, excused=()):
        for trial, stock, ours in zip(trials, *runner.both(trials, trials, variables), strict=True):
            if verdict.finished(trial.name, stock, ours):
                verdict.add(trial.name, same_bits(stock.rows, ours.rows))
                verdict.add(trial.name, all_fired(ours, [name for name in due(trial.case, "") if name not in excused]))
                if stock.digest != ours.digest or (trial.case.watch is not None and not stock.digest):
                    verdict.add(trial.name, [f"the callback read {ours.digest:x}, and {stock.digest:x} in stock"])
        verdict.conclude()

    return compare_trials


@pytest.mark.parametrize("groups", [("tensors", "shapes"), ("values", "placements")], ids="+".join)
def test_variants(compare, groups):
    compare([Trial(name, case, DECODE) for group in groups for name, case in GROUPS[group].items()])


@pytest.mark.parametrize("types", [(F16, F16), *CACHE_TYPES.values()], ids=["f16", *CACHE_TYPES])
def test_published_mixes(compare, types):
    compare([Trial(name, with_cache(case, *types), DECODE) for name, case in PUBLISHED.items()])


@pytest.mark.parametrize("unified", [False, True])
def test_attention_at_each_of_stocks_splittings(compare, unified):
    """From two splits to too many for a cluster, and past 8,192 cells, where stock changes kernels."""
    steps = [step for _ in range(9) for step in (*DECODE[:3], prompt(1021, keep=False))] + DECODE[:3]
    cases = HEADS | {"heads-apart": replace(HEADS["flint"], switches=switched_off("qkrope"), excused=("qkrope",))}
    also = dict.fromkeys(cases, ("attn", "x_attn")) | {"ungrouped": () if unified else ("attn",)}
    trials = [
        Trial(name, replace(case, context={"kv_unified": unified}, also=also[name]), steps)
        for name, case in cases.items()
    ]
    compare(trials, {"GGML_FLASHRT_NO_BATCHED": "1"})


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("types", [(F16, F16), *CACHE_TYPES.values()], ids=["f16", *CACHE_TYPES])
def test_attention_with_each_head_size_and_cache_type(compare, types, unified):
    steps = [step for tokens in (300, 1021, 3000, 4400) for step in (*DECODE[:3], prompt(tokens, keep=False))]
    cases = WIDE_HEADS | {name: HEADS[name] for name in ("flint", "groups-of-3", "groups-of-12")}
    trials = [
        Trial(name, replace(with_cache(case, *types, kv_unified=unified), also=("attn",)), steps + DECODE[:3])
        for name, case in cases.items()
    ]
    compare(trials, {"GGML_FLASHRT_NO_BATCHED": "1"})


def test_prefill(compare, host):
    steps = [*(prompt(tokens) for tokens in (129, 512, 512, 512, 1500)), across(range(1, 4), 50), *DECODE[:2]]
    also = ("x_qkrope", "x_attn", "x_moeffn") if host.on_hopper else ("x_qkrope", "x_attn")
    trials = [Trial(name, replace(case, also=also), steps) for name, case in MANY_EXPERTS.items()]
    compare(trials, {"GGML_FLASHRT_NO_BATCHED": "1"})


@pytest.mark.parametrize(
    "setting", ["default", "GGML_CUDA_PDL=0", "GGML_CUDA_DISABLE_GRAPHS=1", "GGML_CUDA_GRAPH_OPT=1"]
)
def test_decode_then_prefill_then_decode(compare, setting):
    name, _, value = setting.partition("=")
    forked = ("qkv", "qkrope") if name == "GGML_CUDA_GRAPH_OPT" else ()  # the host gives Q, K and V a stream each
    trials = [Trial(family, case, AROUND_PREFILL) for family, case in PLAIN.items()]
    if forked:  # the host's own streams race on Flint: its logits differ from run to run with the overlay off
        trials = [trial for trial in trials if trial.name != "flint"]
    compare(trials, {name: value} if value else None, forked)
