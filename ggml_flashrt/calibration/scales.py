"""From largest magnitudes to E4M3 scales. Every result is a float32, as a kernel would compute it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

E4M3_MAX = np.float32(448)
SMALLEST_SCALE = np.float32(1e-12)


def scale_of(amax: float) -> float:
    return float(max(np.float32(amax) / E4M3_MAX, SMALLEST_SCALE))


def reduce_maxima(maxima: Sequence[float], percentile: float) -> float:
    """One amax from those of the samples, interpolated linearly between the two nearest."""
    return float(np.percentile(maxima, percentile))


def samples_to_drop_one(percentile: float) -> int:
    """The fewest samples among which the largest has no weight in a percentile below 100."""
    return ceil(round(100 / (100 - percentile), 6)) + 1


@dataclass(frozen=True)
class Key:
    """All that a calibration depends on."""

    checkpoint_hash: str
    sequence_length: int
    data_hash: str
    samples: int
    percentile: float | None  # None for one sample


@dataclass(frozen=True)
class Calibration:
    """The scales of each product, by the GGUF name of its weight."""

    key: Key
    activation_scales: dict[str, float]
    weight_scales: dict[str, float]

    @property
    def alphas(self) -> dict[str, float]:
        return {
            name: float(np.float32(scale) * np.float32(self.weight_scales[name]))
            for name, scale in self.activation_scales.items()
        }
