"""The layers of vision towers and of the policy, and dense BF16 weights, in the emulator and on a GPU."""

from functools import partial

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import DISABLE_ALL, Rig
from ggml_flashrt.host.stats import STATS_ON
from ggml_flashrt.policy.judge import cosines
from ggml_flashrt.policy.synth import preset_policy
from kit.cases import PUBLISHED
from kit.emulator import launches
from kit.graph_judges import reordered_problems, telling_seeds, values, wrong_rows
from kit.judges import agrees_with_reference, same_bits
from kit.policies import infer
from kit.recipes.encoders import encoder, patches
from kit.sweeps import compute_seeds
from kit.trials import TRIAL_MARK, Outcome, Trial, prompt

# Stock, then the windows one by one under the reference, and then as they stage for each other.
WAYS = ({DISABLE_ALL: "1"}, REFERENCE_ON, {})
STAGED = "batched::Staged<flashrt::{}>".format


@pytest.mark.parametrize(
    ("recipe", "seeds", "window", "kernels"),
    [
        (encoder, 60, "b_denseffn", {"batched::SlimLaunch", STAGED("ProgramArgs"), STAGED("batched::FinishArgs")}),
        (patches, 16, "p_attn", {STAGED("attention::UnmaskedArgs")}),
    ],
    ids=["norms and FFNs", "attention"],
)
def test_random_graphs(host, verdict, place, recipe, seeds, window, kernels):
    sweep = partial(compute_seeds, recipe, range(seeds), cpu=bool(place))
    plain, checked, chained = (call_in_process(Rig(host), host.flashrt, sweep, STATS_ON | place | way) for way in WAYS)
    logs = checked.log.split(TRIAL_MARK)[1:]
    for expected, found, early, log in telling_seeds(
        zip(plain.result, checked.result, chained.result, logs, strict=True)
    ):
        verdict.add(found.name, [*wrong_rows(expected, found, 0.05), *reordered_problems(expected, found, log)])
        verdict.add(early.name, same_bits(*values(found, early)))
    assert f"frt-href {window} " in checked.log
    assert not place or kernels <= set(launches(chained.log))


@pytest.mark.parametrize("name", ["gemma4-26b", "nemotron-30b"])
def test_published_bf16_layers_keep_their_windows(runner, verdict, place, name):
    trials = [Trial(f"{name} at {tokens}", PUBLISHED[name], [prompt(tokens)]) for tokens in (20, 130)]
    for trial, prefix, ours in zip(trials, "bp", runner.flashrt(trials, place | REFERENCE_ON), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, [f"{prefix}_qkv"]))


@pytest.mark.parametrize("chunk", [10, 50])
def test_the_policy(host, verdict, place, chunk):
    act = partial(infer, preset_policy("pi05-tiny"), chunk)
    plain, checked, chained = (call_in_process(Rig(host), host.flashrt, act, STATS_ON | place | way) for way in WAYS)
    windows = ["p_qkv", "p_oproj", "p_denseffn", "b_qkv", "b_attn", "b_denseffn"]
    verdict.add("reference", agrees_with_reference(Outcome(checked.result, log=checked.log), windows))
    verdict.add("staging", same_bits(checked.result, chained.result))
    offset = plain.result.mean(axis=0)
    assert min(cosines(chained.result - offset, plain.result - offset)) > 0.999
