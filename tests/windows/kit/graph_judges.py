"""Judging the outputs of random graphs."""

import numpy as np

from kit.cases import LARGE_VALUES
from kit.judges import agrees_with_reference, telling
from kit.trials import Outcome

TOLERANCE = 0.02  # of a row's size; the two sides round some activations to different 8-bit neighbours
FEWEST_CHECKED = 4  # tokens


def finite_rows(expected, found):
    """Both sides of each output, without the rows that stock leaves undefined, such as those that see no cell."""
    for want, got in zip(expected.outputs, found.outputs, strict=True):
        defined = np.isfinite(want).all(axis=1)
        yield want[defined], got[defined]


def values(expected, found):
    """Of all outputs, as one row on each side."""
    return [np.concatenate(side, axis=None)[None] for side in zip(*finite_rows(expected, found), strict=True)]


def telling_seeds(seeds):
    """The seeds whose expected outputs vary, which must be nearly all. The others, from a zero row, must be equal."""
    kept, others = [], []
    for seed in seeds:
        want, got = values(*seed[:2])
        if telling(want):
            kept.append(seed)
        else:
            assert np.array_equal(want, got), seed[1].name
            others.append(seed[1].name)
    assert len(kept) > 9 * len(others), others
    return kept


def wrong_rows(expected, found, tolerance=TOLERANCE):
    for number, pair in enumerate(finite_rows(expected, found)):
        want, got = (rows.astype(float) for rows in pair)
        sizes = np.linalg.norm(want, axis=1)
        allowed = tolerance * np.maximum(sizes, np.median(sizes)) if len(sizes) else 0
        if wrong := np.count_nonzero(~(np.linalg.norm(got - want, axis=1) <= allowed)):
            yield f"{wrong} of {len(want)} rows of output {number} are wrong after {' '.join(found.windows)}"


def reordered_problems(expected, found, log):
    """The reference speaks only from four tokens on, and for each reordered window that fired."""
    outcome = Outcome(values(expected, found)[1], log=log)
    reordered = [window for window in outcome.fired if window.startswith(("b_", "p_"))]
    if "frt-href" in log or (reordered and found.tokens >= FEWEST_CHECKED):
        yield from agrees_with_reference(outcome, reordered, LARGE_VALUES)
    elif not telling(outcome.rows):
        yield "the outputs are constant or not finite"
