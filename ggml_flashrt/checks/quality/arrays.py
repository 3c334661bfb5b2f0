"""Judging saved arrays, such as a policy's action chunks."""

from pathlib import Path

import numpy as np

from ggml_flashrt.checks.quality.distance import is_finite, measure, squared_error
from ggml_flashrt.checks.quality.verdict import FEWEST_SAMPLES, Judgement, judge
from ggml_flashrt.errors import UserError


def judge_arrays(reference: Path, baseline: Path, candidate: Path, second_baseline: Path | None) -> Judgement:
    """The yardstick is the distance between the two baselines, or zero with only one."""
    trusted = [reference, baseline, *filter(None, [second_baseline])]
    arrays = {path: _load(path) for path in (*trusted, candidate)}
    for path, values in arrays.items():
        if values.shape != (shape := arrays[reference].shape):
            raise UserError(f"{path} has shape {values.shape} and {reference} {shape}; save the same samples in each.")
        if path in trusted and not is_finite(values):
            raise UserError(f"{path} has values that are not finite; give a sound reference and baseline.")
        if path in trusted and values.min() == values.max():
            raise UserError(f"{path} holds one value throughout, which shows nothing; save real outputs.")
    second = arrays[second_baseline or baseline]
    yardstick = measure(arrays[baseline], second, squared_error)[0].loss
    return judge(arrays[reference], arrays[baseline], arrays[candidate], squared_error, yardstick)


def _load(path: Path) -> np.ndarray:
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give the path of a .npy file.") from error
    except ValueError as error:
        raise UserError(f"{path} is not a whole .npy file of numbers; write it with numpy.save.") from error
    if values.dtype.kind not in "fiu":
        raise UserError(f"{path} holds {values.dtype}; save real numbers.")
    if values.ndim < 2 or len(values) < FEWEST_SAMPLES or not values.size:
        raise UserError(
            f"{path} has shape {values.shape}; save (samples, ..., dimensions) with {FEWEST_SAMPLES} samples or more."
        )
    return values
