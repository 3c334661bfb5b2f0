"""Around each matcher, with other shapes, strides, operands and readers: it declines, or it is right.

Without a GPU, a plan must compute what its nodes do. On a GPU, the kernels must compute what their plan says.
"""

import os
from collections import Counter
from functools import partial

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from kit import recipes
from kit.graph_judges import FEWEST_CHECKED, reordered_problems, telling_seeds, values, wrong_rows
from kit.judges import same_bits
from kit.matchings import form
from kit.recipes.attending import many_long_sequences
from kit.sweeps import Computed, compute_seeds, interpret_seeds
from kit.trials import TRIAL_MARK

SEEDS = range(int(os.environ.get("GRAPH_SEEDS", 150)))
ATTENTION_KINDS = {64, 128, 256, 512, "F16", "BF16", "Q8_0", "Q4_0", "mixed", "cap"}
each_recipe = pytest.mark.parametrize("recipe", recipes.RECIPES, ids=lambda recipe: recipe.__name__)


@pytest.fixture
def interpret(host):
    def interpret_recipe(recipe, seeds, spoil=None):
        sweep = partial(interpret_seeds, recipe, seeds, spoil=spoil)
        return call_in_process(Rig(host), host.flashrt, sweep, {"FRT_ATTNDEC": "1", "OPENBLAS_NUM_THREADS": "1"}).result

    return interpret_recipe


def attention_kinds(matches, window):
    kinds = set()
    for plan in (match.plan for match in matches if match.window == window):
        traits = {"queries": plan["queries"] > 1, "cap": plan["cap"], "mixed": plan["k"]["type"] != plan["v"]["type"]}
        kinds |= {plan["head_size"], Type(plan["k"]["type"]).name, *filter(traits.get, traits)}
    return kinds


@each_recipe
def test_a_plan_computes_what_its_nodes_do(interpret, verdict, recipe):
    taken, matches = Counter(), []
    for expected, found in telling_seeds(interpret(recipe, SEEDS)):
        verdict.add(found.name, wrong_rows(expected, found))
        taken.update(found.windows)
        matches += found.matches
    verdict.conclude()
    for window in recipes.RECIPES[recipe]:
        forms = {form(window, tokens).replace("attn", "attndec" if tokens == 1 else "attn") for tokens in (1, 8, 129)}
        counts = [taken[name] for name in forms]
        assert min(counts) >= 3, (window, counts)
        assert sum(counts) < len(SEEDS)
    if recipe is recipes.attention:
        assert attention_kinds(matches, "attn") == ATTENTION_KINDS
        assert attention_kinds(matches, "b_attn") == ATTENTION_KINDS | {"queries"}


def forget_cap(plan):
    plan["cap"] = 0


def forget_bias(plan):
    plan.get("matrix", {})["bias"] = 0


def exchange_gate_and_up(plan):
    if "routed" in plan and plan["routed"][1]["data"]:
        plan["routed"][:2] = plan["routed"][1::-1]


def swallow_the_norm(plan):
    plan["normed"] = 0


@pytest.mark.parametrize(
    ("recipe", "spoil"),
    [
        (recipes.attention, forget_cap),
        (recipes.projection, forget_bias),
        (recipes.moe_ffn, exchange_gate_and_up),
        (recipes.head, swallow_the_norm),
    ],
    ids=lambda function: function.__name__,
)
def test_a_wrong_plan_is_seen(interpret, recipe, spoil):
    assert any(list(wrong_rows(expected, found)) for expected, found in interpret(recipe, range(40), spoil))


@pytest.mark.parametrize("tokens", [2, FEWEST_CHECKED])
def test_a_kernel_that_spoils_an_output_or_escapes_the_reference_is_seen(tokens):
    def problems(rows, log):
        expected = Computed("seed", [np.array([[1, 2], [np.nan, 0]], np.float32)], tokens)
        return list(reordered_problems(expected, Computed("seed", [np.array(rows, np.float32)], tokens), log))

    fired, checked = "frt-stats b_oproj fired=1\n", "frt-href b_oproj call 1 product checked 9 worst 1.00e-07 bad 0\n"
    log = fired + checked * (tokens >= FEWEST_CHECKED)
    assert not problems([[1, 2], [np.nan, 0]], log)
    assert problems([[1, np.nan], [0, 0]], log)
    assert problems([[0, 0], [0, 0]], log)
    assert bool(problems([[1, 2], [0, 0]], fired)) == (tokens >= FEWEST_CHECKED)


@pytest.mark.gpu
@each_recipe
def test_exact_kernels_give_stocks_bits(host, verdict, recipe):
    sweep, switches = partial(compute_seeds, recipe, SEEDS), STATS_ON | {"GGML_FLASHRT_NO_BATCHED": "1"}
    stock, ours = (call_in_process(Rig(host), build, sweep, switches) for build in (host.stock, host.flashrt))
    for expected, found in telling_seeds(zip(stock.result, ours.result, strict=True)):
        verdict.add(found.name, same_bits(*values(expected, found)))
    verdict.conclude()
    assert set(recipes.RECIPES[recipe]) <= set(fire_counts(ours.log))


@pytest.mark.gpu
@each_recipe
def test_reordered_kernels_compute_their_plans(host, verdict, recipe):
    sweep, switches = partial(compute_seeds, recipe, SEEDS), STATS_ON | REFERENCE_ON
    stock, ours = (call_in_process(Rig(host), build, sweep, switches) for build in (host.stock, host.flashrt))
    logs = ours.log.split(TRIAL_MARK)[1:]
    for expected, found, log in telling_seeds(zip(stock.result, ours.result, logs, strict=True)):
        verdict.add(found.name, reordered_problems(expected, found, log))
    verdict.conclude()
    assert all(f"frt-href {form(window, 8)} " in ours.log for window in set(recipes.RECIPES[recipe]) - {"rows"})


@pytest.mark.gpu
def test_many_long_sequences_take_turns_in_one_window(host):
    sweep = partial(compute_seeds, many_long_sequences, [1])
    stock, ours = (call_in_process(Rig(host), build, sweep, STATS_ON) for build in (host.stock, host.flashrt))
    assert set(fire_counts(ours.log)) == {"b_attn"}
    assert list(wrong_rows(*stock.result, *ours.result)) == []
