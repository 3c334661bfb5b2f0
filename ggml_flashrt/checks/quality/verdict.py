"""Whether a candidate is systematically further from the reference than its baseline is."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from tabulate import tabulate

from ggml_flashrt.checks.quality.distance import Distance, Loss, is_finite, measure

BLOCKS = 16
SIGNIFICANCE = 0.01
FEWEST_SAMPLES = 8  # with much fewer, no outcome is significant


@dataclass(frozen=True)
class Judgement:
    passed: bool
    verdict: str
    yardstick: float
    distances: dict[str, Distance]
    excess: float | None = None  # of the candidate's mean loss over the baseline's
    p_value: float | None = None


def paired_p_value(excess: np.ndarray) -> float:
    """The chance of so large a total if neither side were worse: an exact one-sided sign-flip test.

    Neighbouring samples are not independent, so signs flip by blocks.
    """
    blocks = np.array([block.sum() for block in np.array_split(excess, min(BLOCKS, len(excess)))])
    flipped = np.array(list(product((0, 1), repeat=len(blocks))))
    # Flipping a set of blocks leaves the total at least as large just when their sum is not positive.
    return float(np.mean(flipped @ blocks <= 0))


def judge(
    reference: np.ndarray, baseline: np.ndarray, candidate: np.ndarray, loss: Loss, yardstick: float
) -> Judgement:
    """The candidate fails when its excess loss is both significant and above `yardstick`."""
    theirs, their_losses = measure(reference, baseline, loss)
    distances = {"baseline from reference": theirs}
    if not is_finite(candidate):
        return Judgement(False, "the candidate has values that are not finite", yardstick, distances)
    distances["candidate from reference"], our_losses = measure(reference, candidate, loss)
    distances["candidate from baseline"], _ = measure(baseline, candidate, loss)
    excesses = our_losses - their_losses
    excess, p_value = float(excesses.mean()), paired_p_value(excesses)
    if p_value >= SIGNIFICANCE:
        passed, verdict = True, "not shown to be worse"
    elif excess <= yardstick:
        passed, verdict = True, "systematically worse, but within the yardstick"
    else:
        passed, verdict = False, "systematically worse, and beyond the yardstick"
    return Judgement(passed, verdict, yardstick, distances, excess, p_value)


def format_judgement(judgement: Judgement, loss_name: str) -> str:
    rows = [
        (name, distance.loss, distance.largest_difference, distance.mean_cosine, distance.least_cosine)
        for name, distance in judgement.distances.items()
    ]
    headers = ("", loss_name, "largest difference", "mean cosine", "least cosine")
    table = tabulate(rows, headers, "pipe", floatfmt=("", ".4g", ".4g", ".6f", ".6f"))
    figures = f"Yardstick {judgement.yardstick:.3g}"
    if judgement.excess is not None:
        figures += f", excess {judgement.excess:+.3g}, p = {judgement.p_value:.2g}"
    return f"{table}\n\n{figures}: {judgement.verdict}."
