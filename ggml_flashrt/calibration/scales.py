"""From largest magnitudes to E4M3 scales. Every result is a float32, as a kernel would compute it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from ggml_flashrt.calibration.fidelity import Fidelity

E4M3_MAX = np.float32(448)
SMALLEST_SCALE = np.float32(1e-12)
BLOCK_WEIGHT = re.compile(r"blk\.(\d+)\.(.+)")  # the number of its block, and its role there


def scale_of(amax: float) -> float:
    return float(max(np.float32(amax) / E4M3_MAX, SMALLEST_SCALE))


def reduce_maxima(maxima: Sequence[float], percentile: float) -> float:
    """One amax from those of the samples, interpolated linearly between the two nearest."""
    return float(np.percentile(maxima, percentile))


def samples_to_drop_one(percentile: float) -> int:
    """The fewest samples among which the largest has no weight in a percentile below 100."""
    return ceil(round(100 / (100 - percentile), 6)) + 1


def percentile_to_drop_one(samples: int) -> int:
    """The highest whole percentile in which the largest of two or more samples has no weight."""
    return 100 * (samples - 2) // (samples - 1)


@dataclass(frozen=True)
class Key:
    """All that a calibration depends on."""

    checkpoint_hash: str
    sequence_length: int
    data_hash: str
    samples: int
    percentile: float | None  # None for one sample
    held_out_hash: str
    reference_hash: str | None


@dataclass(frozen=True)
class Calibration:
    """The scales of each product, by the GGUF name of its weight, and what FP8 with them does to the logits."""

    key: Key
    activation_scales: dict[str, float]
    weight_scales: dict[str, float]
    fingerprints: dict[str, str]  # of each weight, by which the overlay knows its model
    kept_in_16_bits: list[str]  # because they would spoil the logits
    not_covered: list[str]  # the head, routers, experts, and weights of other types or odd shapes
    fp8_share: float  # of the multiplications in the blocks' products
    saturated: dict[str, int]  # for each product in FP8, how many of its input's values on the held-out text
    fidelity: dict[str, Fidelity]  # on the held-out text, by comparison

    @property
    def in_fp8(self) -> list[str]:
        others = {*self.kept_in_16_bits, *self.not_covered}
        return [name for name in self.activation_scales if name not in others]

    @property
    def alphas(self) -> dict[str, float]:
        return {
            name: float(np.float32(scale) * np.float32(self.weight_scales[name]))
            for name, scale in self.activation_scales.items()
        }
