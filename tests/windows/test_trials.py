"""The paths behind `GGML_FLASHRT_TRY_*`, in the emulator and on a GPU."""

from functools import partial

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import DISABLE_ALL, TRIAL_PREFIX, Rig
from ggml_flashrt.host.stats import STATS_ON
from ggml_flashrt.policy.judge import cosines
from ggml_flashrt.policy.synth import preset_policy
from kit.cases import PLAIN, PUBLISHED, WHOLE_LAYERS
from kit.emulator import launches
from kit.graph_judges import reordered_problems, telling_seeds, values, wrong_rows
from kit.judges import agrees_with_reference, same_bits
from kit.policies import infer
from kit.recipes.encoders import encoder
from kit.sweeps import compute_seeds
from kit.trials import TRIAL_MARK, Outcome, Trial, across, prompt

STAGING, NORMS, CUBLAS, ATTENTION = ({TRIAL_PREFIX + name: "1"} for name in ("STAGING", "NORMS", "CUBLAS", "ATTENTION"))
SEEDS = range(60)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """The variables that send kernels there."""
    return request.getfixturevalue("emulated") if request.param == "emulator" else {}


@pytest.fixture
def encoders(host, place):
    def compute(switches):
        sweep = partial(compute_seeds, encoder, SEEDS, cpu=bool(place))
        return call_in_process(Rig(host), host.flashrt, sweep, STATS_ON | place | switches)

    return compute


@pytest.mark.parametrize("name", [*WHOLE_LAYERS, "flint"])
def test_early_staging_keeps_a_models_bits(runner, verdict, place, name):
    trial = Trial(name, (WHOLE_LAYERS | PLAIN)[name], [prompt(4), across(range(3))])
    (apart,), (early,) = (runner.flashrt([trial], place | switch) for switch in ({}, STAGING))
    if verdict.finished(name, apart, early):
        verdict.add(name, same_bits(apart.rows, early.rows))
        assert early.fired == apart.fired
        if place:
            assert len(launches(apart.log)) - len(launches(early.log)) >= 2 * trial.case.preset.layers


@pytest.mark.parametrize("others", [{}, NORMS | CUBLAS], ids=["alone", "with the others"])
def test_early_staging_keeps_the_bits_of_random_graphs(encoders, verdict, place, others):
    apart, early = encoders(others), encoders(others | STAGING)
    for expected, found in telling_seeds(zip(apart.result, early.result, strict=True)):
        verdict.add(found.name, same_bits(*values(expected, found)))
    assert not place or len(launches(early.log)) < len(launches(apart.log))


@pytest.mark.parametrize(
    ("switches", "signs"),
    [
        (NORMS, {"batched::Staged<flashrt::ProgramArgs>"}),
        (CUBLAS, {"batched::FinishArgs", "batched::Staged<flashrt::batched::FinishArgs>"}),
        (NORMS | CUBLAS, set()),
    ],
    ids=["norms", "cublas", "both"],
)
def test_encoders_are_right(encoders, verdict, place, switches, signs):
    plain, ours = encoders({DISABLE_ALL: "1"}), encoders(switches | REFERENCE_ON)
    logs = ours.log.split(TRIAL_MARK)[1:]
    for expected, found, log in telling_seeds(zip(plain.result, ours.result, logs, strict=True)):
        verdict.add(found.name, [*wrong_rows(expected, found, 0.05), *reordered_problems(expected, found, log)])
    assert not place or signs <= set(launches(ours.log))


@pytest.mark.parametrize("name", ["gemma4-26b", "nemotron-30b"])
def test_cublas_keeps_the_windows_of_published_bf16_layers(runner, verdict, place, name):
    trials = [Trial(f"{name} at {tokens}", PUBLISHED[name], [prompt(tokens)]) for tokens in (20, 130)]
    for trial, prefix, ours in zip(trials, "bp", runner.flashrt(trials, place | CUBLAS | REFERENCE_ON), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, [f"{prefix}_qkv"]))


@pytest.mark.parametrize("chunk", [10, 50])
def test_the_policy_is_right_with_them_all(host, verdict, place, chunk):
    def act(switches):
        return call_in_process(Rig(host), host.flashrt, partial(infer, preset_policy("pi05-tiny"), chunk), switches)

    switches = place | STATS_ON | NORMS | CUBLAS | ATTENTION
    plain, checked, chained = act(place | {DISABLE_ALL: "1"}), act(switches | REFERENCE_ON), act(switches | STAGING)
    windows = ["p_qkv", "p_oproj", "p_denseffn", "b_qkv", "b_attn", "b_denseffn"]
    verdict.add("reference", agrees_with_reference(Outcome(checked.result, log=checked.log), windows))
    verdict.add("staging", same_bits(checked.result, chained.result))
    offset = plain.result.mean(axis=0)
    assert min(cosines(chained.result - offset, plain.result - offset)) > 0.999
