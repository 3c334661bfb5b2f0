"""A kernel that stages its rows for the next window changes no bit. With the host reference on, none does."""

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from kit.cases import PLAIN, WHOLE_LAYERS
from kit.emulator import launches
from kit.judges import same_bits
from kit.trials import Trial, across, prompt


@pytest.mark.parametrize("name", [*WHOLE_LAYERS, "flint"])
def test_a_model_keeps_its_bits(runner, verdict, place, name):
    steps = [prompt(4), across(range(3))] if place else [prompt(200), *[prompt(4)] * 3, across(range(3)), prompt(50)]
    trial = Trial(name, (WHOLE_LAYERS | PLAIN)[name], steps)
    (apart,), (early,) = (runner.flashrt([trial], place | switches) for switches in (REFERENCE_ON, {}))
    if verdict.finished(name, apart, early):
        verdict.add(name, same_bits(apart.rows, early.rows))
        assert early.fired.keys() == apart.fired.keys()
        if place:
            assert len(launches(apart.log)) - len(launches(early.log)) >= 2 * trial.case.preset.layers
