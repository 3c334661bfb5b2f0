"""With FRT_ATTNDEC, attention is within 1e-5 of stock's F32 vector kernel."""

import re
from dataclasses import replace

import pytest

from kit.cases import HEADS
from kit.trials import Trial, prompt

pytestmark = pytest.mark.gpu

CHECKED = {
    "GGML_CUDA_DISABLE_GRAPHS": "1",
    "FRT_ATTNDEC": "1",
    "FRT_ATTNDEC_CHECK": "1",
    "FRT_ATTNDEC_CHECK_REF": "vec",
}
DEPTHS = 4


@pytest.mark.parametrize("unified", [False, True])
def test_short_and_long_caches(runner, unified):
    steps = [step for _ in range(DEPTHS) for step in (prompt(1), prompt(1700, keep=False))]
    trials = [Trial(name, replace(case, context={"kv_unified": unified}), steps) for name, case in HEADS.items()]
    for trial, ours in zip(trials, runner.flashrt(trials, CHECKED), strict=True):
        assert ours.crash is None, trial.name
        bad = re.findall(r"frt-attncheck attndec .* checked [1-9].* bad (\d+)", ours.log)
        assert bad == ["0"] * DEPTHS * trial.case.preset.layers, trial.name
