"""How close logits lie to those of a reference. Each has a row for every position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggml_flashrt.checks.quality.distance import cosines_of_sums, kl_divergence

TARGET_COSINE = 0.998
TARGET_SHARE = 0.8  # of the blocks' work, in FP8

# The comparisons. The model is the calibrated file as the host runs it.
FP8_TO_MODEL = "fp8_to_model"
FP8_TO_REFERENCE = "fp8_to_reference"
MODEL_TO_REFERENCE = "model_to_reference"


@dataclass(frozen=True)
class Fidelity:
    """A policy's cosines are those of its action dimensions, and it lacks the figures that only logits have."""

    positions: int
    cosine: float  # the mean over positions
    least_cosine: float
    centered_cosine: float | None  # the mean, after each row loses its own mean, which softmax ignores
    largest_difference: float
    kl_divergence: float | None  # the mean
    same_top_token: float | None  # the share of positions


def cosines(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """One for each position."""
    pairs = ((reference, logits), (reference, reference), (logits, logits))
    return cosines_of_sums(*(np.einsum("ij,ij->i", *pair, dtype=np.float64) for pair in pairs))


def position_figures(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """What `summarize` needs of some positions, so that their logits need not be kept."""
    reference, logits = reference.astype(np.float64), logits.astype(np.float64)
    return np.stack(
        [
            cosines(reference, logits),
            cosines(*(rows - rows.mean(axis=1, keepdims=True) for rows in (reference, logits))),
            np.abs(logits - reference).max(axis=1),
            kl_divergence(reference, logits),
            reference.argmax(axis=1) == logits.argmax(axis=1),
        ]
    )


def summarize(figures: Sequence[np.ndarray]) -> Fidelity:
    plain, centered, differences, divergences, same = np.concatenate(figures, axis=1)
    values = (plain.mean(), plain.min(), centered.mean(), differences.max(), divergences.mean(), same.mean())
    return Fidelity(len(plain), *map(float, values))
