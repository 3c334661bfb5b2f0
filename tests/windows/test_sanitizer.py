"""compute-sanitizer finds no bad access and no race in the overlay's kernels."""

import pickle
import re
import sys
from dataclasses import replace
from functools import partial

import pytest

from ggml_flashrt.host.process import python_path
from ggml_flashrt.host.rig import MMA_PREFILL, STAND_IN, Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from ggml_flashrt.policy.synth import preset_policy
from kit.cases import CACHE_TYPES, F16, HEADS, MANY_EXPERTS, PLAIN, PUBLISHED, SHAPES, WIDE_HEADS, Case, with_cache
from kit.fp8 import pretend_calibration
from kit.judges import all_fired
from kit.policies import infer
from kit.recipes.encoders import encoder, patches
from kit.runner import execute
from kit.sweeps import compute_seeds, few_tokens_or_quants
from kit.trials import TRACE_VARIABLE, Trial, across, prompt

pytestmark = pytest.mark.sanitizer

PREFILL = prompt(200)
STEPS = [prompt(1), PREFILL, prompt(1), across(range(8)), prompt(4)]
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
RUNS = {f"{tool}-{name}": (tool, {name: case}) for tool in CLEAN for name, case in (PLAIN | PUBLISHED).items()}
RUNS["memcheck-shapes"] = ("memcheck", SHAPES)
each_tool = pytest.mark.parametrize("tool", CLEAN)


def sanitizer(tool, kernels=("flashrt",)):
    # The host makes CUDA calls that it expects to fail.
    options = f"--tool {tool} --report-api-errors no --show-backtrace no --print-limit 20"
    return [
        "compute-sanitizer",
        *options.split(),
        *(word for name in kernels for word in ("--kernel-name", f"kns={name}")),
    ]


def findings(tool, log):
    found = list(dict.fromkeys(re.findall(r"^=========\s+(\S.{0,200})", log, re.MULTILINE)))
    return [] if CLEAN[tool] in log else found[:12] + found[12:][-1:] or ["it printed no summary"]


@pytest.fixture
def sanitize(runner, verdict):
    def sanitize_trials(tool, trials, windows, variables=None, kernels=("flashrt",)):
        """`windows` gives those that must fire in a trial."""
        outcomes, log = runner.work(runner.builds.flashrt, trials, variables, sanitizer(tool, kernels))
        verdict.add(tool, findings(tool, log))
        for trial, ours in zip(trials, outcomes, strict=False):
            if verdict.finished(trial.name, ours):
                verdict.add(trial.name, all_fired(ours, windows(trial)))
        verdict.conclude()

    return sanitize_trials


def without_cublas(trial):
    """racecheck itself faults on stock's BF16 products of many tokens, so the prefill gets Q8_0 in their place."""
    if trial.name not in ("gemma4-26b", "nemotron-30b", "qwen3-30b"):
        return [trial]
    preset = trial.case.preset
    mix = tuple(replace(rule, type="Q8_0") if rule.type == "BF16" else rule for rule in preset.mix)
    return [
        replace(trial, steps=[prompt(50) if step == PREFILL else step for step in trial.steps]),
        Trial(f"{trial.name} in Q8_0", replace(trial.case, preset=replace(preset, mix=mix)), trial.steps),
    ]


@pytest.mark.parametrize(("tool", "cases"), RUNS.values(), ids=RUNS)
def test_the_usual_kernels(sanitize, due, tool, cases):
    trials = [Trial(name, case, STEPS) for name, case in cases.items()]
    if tool == "racecheck":
        trials = [part for trial in trials for part in without_cublas(trial)]
    sanitize(tool, trials, lambda trial: due(trial.case, "", "b_", *["p_"] * (PREFILL in trial.steps), attention=True))


@each_tool
@pytest.mark.parametrize("arch", ["89", "120"])
def test_the_kernels_of_a_gpu_with_99_kib(sanitize, host, tool, arch):
    """Prefill on mma.sync, heads of 512 with one buffer, and as 89 the copies of GPUs before Hopper."""
    if arch == "89" and not (host.on_hopper and (host.flashrt / "libggml-flashrt-sm80.so").exists()):
        pytest.skip("needs Hopper, and a build made with --cmake GGML_FLASHRT_SM80_TWIN=ON")
    cases = {name: (PUBLISHED | WIDE_HEADS)[name] for name in ("gpt-oss-20b", "256-and-512")}
    variables = {MMA_PREFILL: "1"} | ({STAND_IN: arch} if host.on_hopper else {})
    trials = [Trial(name, case, STEPS) for name, case in cases.items()]
    sanitize(tool, trials, lambda _trial: ["p_qkv", "attn", "b_attn"], variables)


@each_tool
def test_exact_prefill(sanitize, hopper, tool):
    """Windows take the other products too, since racecheck itself faults on those of stock."""
    case = Case(replace(MANY_EXPERTS["flint"].preset, router_type="Q8_0"))
    variables = {f"GGML_FLASHRT_NO_P_{name}": "1" for name in ("QKV", "ATTN", "MOEFFN", "MATMUL_ID")}
    sanitize(tool, [Trial("flint", case, [prompt(160)])], lambda _: ["x_qkrope", "x_attn", "x_moeffn"], variables)


@each_tool
@pytest.mark.parametrize(
    ("types", "kernel"), [((F16, F16), "attend_mmas"), (CACHE_TYPES["q8_0"], "attend_long_quants")], ids=["f16", "q8_0"]
)
def test_attention_over_a_long_cache(sanitize, runner, tool, types, kernel):
    """The kernels that fill the cache are not watched, so that they run at full speed."""
    case = HEADS["flint"]
    case = with_cache(replace(case, preset=replace(case.preset, layers=2, dense_layers=1)), *types, kv_unified=False)
    trial = Trial("long", case, [step for _ in range(2) for step in (prompt(4200, keep=False), prompt(1))])
    (traced,) = runner.flashrt([trial], {TRACE_VARIABLE: "1"})
    assert {kernel, "join_parts"} <= traced.kernels, traced.crash
    sanitize(tool, [trial], lambda _: ["attn"], kernels=("attend_vectors", kernel, "join_parts"))


@each_tool
@pytest.mark.parametrize("types", CACHE_TYPES.values(), ids=CACHE_TYPES)
def test_each_cache_type(sanitize, tool, types):
    steps = [prompt(1), prompt(300, keep=False), prompt(1), prompt(5), across(range(3))]
    trials = [
        Trial(name, with_cache(case, *types, kv_unified=unified), steps)
        for name, case in (WIDE_HEADS | {"groups-of-3": HEADS["groups-of-3"]}).items()
        for unified in (False, True)
    ]
    sanitize(tool, trials, lambda _: ["attn", "b_attn"], kernels=("attend_", "join_", "finish_head", "run_program"))


@each_tool
def test_the_snapshots_of_drafts(sanitize, tool):
    steps = [PREFILL, prompt(4), across(range(2), 3)]
    names = ("qwen35-35b", "nemotron-30b")
    trials = [Trial(name, replace(PUBLISHED[name], context={"n_rs_seq": 3}), steps) for name in names]
    trials = [without_cublas(trial)[-1] for trial in trials]
    sanitize(tool, trials, lambda _: ["p_recurrent", "b_recurrent"], kernels=("_steps", "_chunks", "save_states"))


@each_tool
def test_fp8(sanitize, host, hopper, model_file, tmp_path, tool):
    case, scales = PLAIN["llama"], tmp_path / "scales.json"
    pretend_calibration(host, model_file(case.preset), scales)
    windows = ["f_qkv", "f_qkrope", "f_oproj", "f_denseffn", "f_matmul"]
    sanitize(
        tool,
        [Trial("llama", case, [prompt(200), prompt(50), prompt(10)])],
        lambda _: windows,
        {"FRT_FP8": str(scales), "FRT_FP8_MIN_TOKENS": "2"},
    )


ENCODERS = {
    "memcheck-policy": (lambda: partial(infer, preset_policy("pi05-tiny"), 50, robot=None), {"p_attn", "b_attn"}),
    "memcheck-encoder": (lambda: partial(compute_seeds, encoder, range(30)), {"p_denseffn", "b_denseffn"}),
    "memcheck-patches": (lambda: partial(compute_seeds, patches, range(12)), {"p_attn"}),
    "racecheck-encoder": (lambda: partial(few_tokens_or_quants, encoder, 16), {"b_denseffn", "b_qkv"}),
    "racecheck-patches": (lambda: partial(few_tokens_or_quants, patches, 12), {"p_attn"}),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_the_policy_and_vision_towers(host, tmp_path, name):
    tool, (make_work, windows) = name.partition("-")[0], ENCODERS[name]
    (tmp_path / "call").write_bytes(pickle.dumps(partial(make_work(), host.flashrt)))
    environment = Rig(host).environment(host.flashrt, STATS_ON) | python_path()
    status, log = execute([*sanitizer(tool), sys.executable, "-m", "ggml_flashrt.host.process", tmp_path], environment)
    assert (status, findings(tool, log)) == (0, []), log[-1500:]
    assert {window for window in windows if host.on_hopper or window != "p_denseffn"} <= set(fire_counts(log))
