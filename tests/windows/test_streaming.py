"""One token's products when a block's share is too large to hold, so that it streams through shared memory."""

from dataclasses import replace

import pytest

from ggml_flashrt.host.rig import STAND_IN
from ggml_flashrt.models.published import ALL_PRESETS
from kit.cases import Case
from kit.judges import all_fired, distances, same_bits
from kit.trials import Trial, prompt

WINDOWS = ["recurrent", "denseffn"]
# In a row of NVFP4, 16 blocks of 64 are left after an even number of turns of a warp, or 10 after an odd number.
WIDTHS = (5120, 2688)
TOLERANCE = 0.05  # the CPU backend rounds activations otherwise


def two_layers(name, **changes):
    """Its delta net has a small F32 or BF16 matrix, with long rows, beside the quantized ones."""
    preset = replace(ALL_PRESETS[name], layers=2, pattern="RA", vocab=512, **changes)
    return Trial(f"{name} {changes}", Case(preset), [prompt(1)] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["0", "120"], ids=["own", "99 KiB"])
def test_they_have_stocks_bits(host, runner, verdict, arch):
    if arch != "0" and not host.on_hopper:
        pytest.skip("only Hopper stands in for other GPUs")
    trials = [two_layers("qwen35-27b", width=width) for width in WIDTHS] + [two_layers("qwen35-27b-q8")]
    for trial, stock, ours in zip(trials, *runner.both(trials, trials, {STAND_IN: arch}), strict=True):
        if verdict.finished(trial.name, stock, ours):
            verdict.add(trial.name, same_bits(stock.rows, ours.rows))
            verdict.add(trial.name, all_fired(ours, WINDOWS))


@pytest.mark.parametrize("width", WIDTHS)
def test_they_are_right_in_the_emulator(runner, emulated, verdict, width):
    """Its GPU has few SMs, so a tiny model's shares stream."""
    trial = two_layers("qwen35-27b-tiny", width=width, ffn_width=768)
    (plain,), (ours,) = runner.flashrt([trial]), runner.flashrt([trial], emulated)
    if verdict.finished(trial.name, plain, ours):
        verdict.add(trial.name, all_fired(ours, WINDOWS))
        assert distances(plain.rows, ours.rows).max() < TOLERANCE
