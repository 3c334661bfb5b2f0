"""Prefill on mma.sync, with each width of its tiles, in each format that it decodes."""

from functools import partial

import pytest
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import MMA_PREFILL, STAND_IN, Rig
from ggml_flashrt.host.stats import STATS_ON
from kit.emulator import launches
from kit.graph_judges import values
from kit.judges import agrees_with_reference
from kit.recipes.projections import skewed_prefill
from kit.sketch import FORMATS
from kit.sweeps import compute_each
from kit.trials import TRIAL_MARK, Outcome

DECODED = [kind for kind in FORMATS if kind not in (Type.F16, Type.F32)]
# Experts, and those that a token uses.
ROUTINGS = {"32 columns": (16, 2), "64 columns": (4, 2), "a head for each pair": (150, 1)}


@pytest.mark.parametrize(("experts", "slots"), ROUTINGS.values(), ids=ROUTINGS)
def test_no_value_is_bad(host, verdict, place, experts, slots):
    recipes = [partial(skewed_prefill, kind, experts, slots) for kind in DECODED]
    switches = place | STATS_ON | REFERENCE_ON | {MMA_PREFILL: "1"}
    switches |= {STAND_IN: "120"} if place or host.on_hopper else {}
    done = call_in_process(Rig(host), host.flashrt, partial(compute_each, recipes, cpu=bool(place)), switches)
    assert len(done.result) == len(DECODED)
    for found, log in zip(done.result, done.log.split(TRIAL_MARK)[1:], strict=True):
        verdict.add(found.name, agrees_with_reference(Outcome(values(found, found)[1], log=log), ["p_matmul_id"]))
        assert not place or "batched::TiledArgs" in launches(log)
