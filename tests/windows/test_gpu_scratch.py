"""Extra device memory stays under 5% of the model or 256 MiB, whichever is more."""

import re
from dataclasses import replace

import pytest

from ggml_flashrt.models.presets import PRESETS
from kit.cases import Case
from kit.judges import all_fired
from kit.trials import Trial, across, prompt

pytestmark = pytest.mark.gpu

# Scratch follows a layer's shapes and the batch, so two full-size layers need as much as the whole model.
CASE = Case(replace(PRESETS["flint"], layers=2, dense_layers=1, vocab=2048))
LIMIT = max(256 << 20, CASE.preset.file_bytes // 20)
REFUSED = "no GPU memory for scratch"
# Each is repeated, since a block that a captured graph uses is kept when a larger one is needed.
GROWING = [step for step in (prompt(1), across(range(32)), prompt(512)) for _ in range(3)] + [prompt(2048)]
TOO_LARGE = [prompt(8192)]  # the experts' products alone would take 384 MiB


def test_scratch_stays_within_the_limit(runner, verdict, due):
    trials = [
        Trial(name, CASE, [replace(step, keep=False) for step in steps])
        for name, steps in (("growing", GROWING), ("too large", TOO_LARGE))
    ]
    growing, too_large = outcomes = runner.flashrt(trials)
    for trial, ours in zip(trials, outcomes, strict=True):
        if verdict.finished(trial.name, ours):
            held = sum(map(int, re.findall(r"frt-scratch bytes=(\d+)", ours.log)))
            print(f"{trial.name}: {held / 2**20:.0f} MiB of scratch")
            if held > LIMIT or (ours is growing and not held):
                verdict.add(trial.name, [f"{held:,} bytes of scratch; the limit is {LIMIT:,}"])
    verdict.add("growing", all_fired(growing, due(CASE, "", "b_", "p_", attention=True)))
    if REFUSED in growing.log:
        verdict.add("growing", ["a window got no scratch"])
    if due(CASE, "p_") and REFUSED not in too_large.log:
        verdict.add("too large", ["nothing said that stock kernels ran in place of a window"])
    verdict.conclude()
