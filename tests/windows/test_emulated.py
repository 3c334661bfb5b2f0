"""The kernels themselves, with no GPU: their arithmetic, their addresses and their barriers."""

import os
import subprocess
from functools import partial

import pytest
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import MMA_PREFILL, Rig, describe_exit
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from kit import fp8, recipes
from kit.cases import CACHE_TYPES, HEADS, PLAIN, WHOLE_LAYERS, with_cache
from kit.emulator import EMULATOR, build_program, launches
from kit.graph_judges import reordered_problems, telling_seeds, wrong_rows
from kit.judges import agrees_with_reference, all_fired, distances
from kit.matchings import form
from kit.sweeps import compute_seeds
from kit.trials import TRIAL_MARK, Trial, across, prompt

SEEDS = range(int(os.environ.get("EMULATED_SEEDS", 50)))
TOLERANCE = 0.05  # ggml's CPU backend rounds activations and queries otherwise than its CUDA backend
EXACT = {"GGML_FLASHRT_NO_BATCHED": "1"}


def each_recipe(but=None):
    chosen = [recipe for recipe in recipes.RECIPES if recipe is not but]
    return pytest.mark.parametrize("recipe", chosen, ids=lambda recipe: recipe.__name__)


@pytest.fixture
def sweep(host, emulated):
    """A function that gives, for each seed, the CPU backend's result, the emulator's, and its log."""

    def sweep_recipe(recipe, switches):
        compute, switches = partial(compute_seeds, recipe, SEEDS, cpu=True), STATS_ON | emulated | switches
        plain, ours = (call_in_process(Rig(host), host.flashrt, compute, each) for each in ({}, switches))
        return telling_seeds(zip(plain.result, ours.result, ours.log.split(TRIAL_MARK)[1:], strict=True))

    return sweep_recipe


def test_the_emulator_sees_faults(emulated, tmp_path):
    program = build_program(emulated["LD_PRELOAD"], EMULATOR / "planted.cu", tmp_path)
    assert subprocess.run([program, "none"]).returncode == 0
    for fault, symptom in {
        "no-wait": "the row is wrong",
        "no-barrier": "the row is wrong",
        "overrun": "wrote past its shared memory",
        "deadlock": "wait for each other",
        "unknown": "not emulated: brkpt",
        "misaligned": "signal",
    }.items():
        done = subprocess.run([program, fault], capture_output=True, text=True)
        assert done.returncode and symptom in done.stderr + describe_exit(done.returncode, ""), fault


@each_recipe()
def test_exact_kernels_compute_what_their_nodes_do(sweep, verdict, recipe):
    seeds = sweep(recipe, EXACT)
    for expected, found, _log in seeds:
        verdict.add(found.name, wrong_rows(expected, found, TOLERANCE))
    assert set(recipes.RECIPES[recipe]) <= set(fire_counts("".join(log for *_, log in seeds)))


@each_recipe(but=recipes.rows)
def test_reordered_kernels_compute_their_plans(sweep, verdict, recipe):
    seeds = sweep(recipe, REFERENCE_ON)
    for expected, found, log in seeds:
        verdict.add(found.name, reordered_problems(expected, found, log))
    if recipe is recipes.attention:
        assert any("attention::WidePrefillArgs" in launches(log) for *_, log in seeds)
    for window in (form(name, tokens) for name in recipes.RECIPES[recipe] for tokens in (8, 129)):
        assert any(f"frt-href {window} " in log for *_, log in seeds), window


def test_prefill_on_mma_sync(sweep, verdict):
    seeds = sweep(recipes.expert_projection, REFERENCE_ON | {"GGML_FLASHRT_AS": "89", MMA_PREFILL: "1"})
    for expected, found, log in seeds:
        verdict.add(found.name, reordered_problems(expected, found, log))
    assert any("batched::TiledArgs" in launches(log) for *_, log in seeds)


@pytest.mark.parametrize("tokens", [10, 70, 129])
def test_fp8_products(host, emulated, tmp_path, tokens):
    product = fp8.calibrate(host, tmp_path / "scales.json", Type.NVFP4)
    switches = STATS_ON | emulated | {"FRT_FP8": str(tmp_path / "scales.json"), "FRT_FP8_MIN_TOKENS": "2"}
    done = call_in_process(Rig(host), host.flashrt, partial(fp8.compute, Type.NVFP4, [tokens]), switches)
    assert set(fire_counts(done.log)) == {"f_matmul", "f_denseffn"}
    assert ("batched::SlimLaunch" in launches(done.log)) == (tokens <= 128)
    assert fp8.are_numpys(product, fp8.input_rows(tokens), *done.result[0])


@pytest.mark.parametrize("name", [*WHOLE_LAYERS, "flint"])
def test_a_model(runner, emulated, verdict, due, name):
    case = (WHOLE_LAYERS | PLAIN)[name]
    lone, batch = Trial("one token", case, [prompt(1)] * 3), Trial("drafts", case, [across(range(2), 4)])
    (plain,), (alone, batched) = runner.flashrt([lone]), runner.flashrt([lone, batch], emulated | REFERENCE_ON)
    if verdict.finished(name, plain, alone, batched):
        # The CPU backend's allocator may overlap what stock's fused sum of the experts needs apart.
        verdict.add(lone.name, all_fired(alone, set(due(case, "")) - {"moeffn", "router"}))
        verdict.add(batch.name, agrees_with_reference(batched, due(case, "b_", attention=True)))
        assert distances(plain.rows, alone.rows).min() < TOLERANCE  # in the others, a token's routing may flip


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_narrow_heads_on_a_quantized_cache_of_1024_cells(runner, emulated, verdict, kind):
    """There they take the kernel for long caches. The CPU backend fills the cache on both sides."""
    case = with_cache(HEADS["groups-of-12"], *CACHE_TYPES[kind])
    trial = Trial(kind, case, [prompt(900, keep=False), prompt(1), prompt(1)])
    (plain,), (ours,) = (runner.flashrt([trial], each) for each in ({}, emulated | {"GGML_FLASHRT_OFF": "all:2-"}))
    if verdict.finished(kind, plain, ours):
        assert {name for name in launches(ours.log) if "attention::Lo" in name} == {
            "attention::LongQuantsArgs",
            "attention::LoneJoinArgs",
        }
        assert distances(plain.rows, ours.rows).max() < TOLERANCE
