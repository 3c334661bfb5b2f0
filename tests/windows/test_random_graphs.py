"""Around each matcher, with other shapes, strides, operands and readers: it declines, or it is right.

Without a GPU, a plan must compute what its nodes do. On a GPU, the kernels must compute what their plan says.
"""

import os
from collections import Counter
from functools import partial

import numpy as np
import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from kit import recipes
from kit.cases import LARGE_VALUES
from kit.judges import agrees_with_reference, same_bits
from kit.matchings import form
from kit.sweeps import compute_seeds, interpret_seeds
from kit.trials import TRIAL_MARK, Outcome

SEEDS = range(int(os.environ.get("GRAPH_SEEDS", 150)))
TOLERANCE = 0.02  # of a row's size; the two sides round some activations to different 8-bit neighbours
each_recipe = pytest.mark.parametrize("recipe", recipes.RECIPES, ids=lambda recipe: recipe.__name__)


def wrong_rows(expected, found):
    for number, (want, got) in enumerate(zip(expected.outputs, found.outputs, strict=True)):
        want, got = (rows[np.isfinite(want).all(axis=1)].astype(float) for rows in (want, got))
        sizes = np.linalg.norm(want, axis=1)
        allowed = TOLERANCE * np.maximum(sizes, np.median(sizes)) if len(sizes) else 0
        if wrong := np.count_nonzero(~(np.linalg.norm(got - want, axis=1) <= allowed)):
            yield f"{wrong} of {len(want)} rows of output {number} are wrong after {' '.join(found.windows)}"


@pytest.fixture
def interpret(host):
    def interpret_recipe(recipe, seeds, spoil=None):
        sweep = partial(interpret_seeds, recipe, seeds, spoil=spoil)
        return call_in_process(Rig(host), host.flashrt, sweep, {"FRT_ATTNDEC": "1", "OPENBLAS_NUM_THREADS": "1"}).result

    return interpret_recipe


@each_recipe
def test_a_plan_computes_what_its_nodes_do(interpret, verdict, recipe):
    taken = Counter()
    for expected, found in interpret(recipe, SEEDS):
        verdict.add(found.name, wrong_rows(expected, found))
        taken.update(found.windows)
    verdict.conclude()
    for window in recipes.RECIPES[recipe]:
        counts = [
            taken[form(window, tokens).replace("attn", "attndec" if tokens == 1 else "attn")] for tokens in (1, 8, 129)
        ]
        assert min(counts) >= 3, (window, counts)
        assert sum(counts) < len(SEEDS)


def forget_bias(plan):
    plan.get("matrix", {})["bias"] = 0


def exchange_gate_and_up(plan):
    plan.get("routed", [])[:2] = plan.get("routed", [])[1::-1]


def swallow_the_norm(plan):
    plan["normed"] = 0


@pytest.mark.parametrize(
    ("recipe", "spoil"),
    [(recipes.projection, forget_bias), (recipes.moe_ffn, exchange_gate_and_up), (recipes.head, swallow_the_norm)],
    ids=lambda function: function.__name__,
)
def test_a_wrong_plan_is_seen(interpret, recipe, spoil):
    assert any(list(wrong_rows(expected, found)) for expected, found in interpret(recipe, range(12), spoil))


@pytest.mark.gpu
@each_recipe
def test_exact_kernels_give_stocks_bits(host, verdict, recipe):
    sweep, switches = partial(compute_seeds, recipe, SEEDS), STATS_ON | {"GGML_FLASHRT_NO_BATCHED": "1"}
    stock, ours = (call_in_process(Rig(host), build, sweep, switches) for build in (host.stock, host.flashrt))
    for expected, found in zip(stock.result, ours.result, strict=True):
        for want, got in zip(expected.outputs, found.outputs, strict=True):
            if np.isfinite(want).all():
                verdict.add(found.name, same_bits(want, got))
    verdict.conclude()
    assert set(recipes.RECIPES[recipe]) <= set(fire_counts(ours.log))


@pytest.mark.gpu
@each_recipe
def test_reordered_kernels_compute_their_plans(host, verdict, recipe):
    ours = call_in_process(Rig(host), host.flashrt, partial(compute_seeds, recipe, SEEDS), REFERENCE_ON)
    for found, log in zip(ours.result, ours.log.split(TRIAL_MARK)[1:], strict=True):
        if "frt-href" in log:
            verdict.add(found.name, agrees_with_reference(Outcome(np.zeros(1), log=log), [], LARGE_VALUES))
    verdict.conclude()
    assert all(f"frt-href {form(window, 8)} " in ours.log for window in recipes.RECIPES[recipe])
