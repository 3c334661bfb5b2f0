"""Estimate the second moments of a weight's inputs from sums over a text."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

MAX_SPAN = 2048  # of columns whose inputs' correlation is kept
_PRIOR_TOKENS = 16  # an expert starts from the average of all, as if it had seen so many tokens
_FLOOR = 0.05  # of the median input's energy, added to each: other text may use what this one did not
_LEAST_DAMPING = 0.02


@dataclass(frozen=True)
class Importance:
    sizes: np.ndarray  # each input's root mean square, relative to the others, with a row for each expert
    tokens: float
    _roots: np.ndarray  # of the sums of squares, over all experts
    _sums: np.ndarray
    _cross: np.ndarray | None

    def correlations(self) -> Iterator[np.ndarray]:
        """Diagonal blocks of the inputs' correlation, which experts share. The fewer the tokens, the nearer to I."""
        width = len(self._roots)
        step = span_width(width) if self._cross is None else self._cross.shape[1]
        for start in range(0, width, step):
            span = slice(start, start + step)
            roots = self._roots[span]
            if self._cross is None:  # all that is known is that inputs with a mean move together
                means = (self._sums[span] / roots / self.tokens**0.5).clip(-1, 1)
                correlation = np.outer(means, means)
            else:
                correlation = self._cross[span, : len(roots)] / roots / roots[:, None]
            correlation *= (1 - _LEAST_DAMPING) * self.tokens / (self.tokens + len(roots))
            np.fill_diagonal(correlation, 1)
            yield correlation


def span_width(columns: int) -> int:
    """The width of the fewest spans of whole blocks that cover a row. The last may be narrower."""
    spans = -(-columns // MAX_SPAN)
    return -(-columns // (64 * spans)) * 64


def weigh(counts: np.ndarray, squares: np.ndarray, sums: np.ndarray | None, cross: np.ndarray | None) -> Importance:
    """From the tokens that each expert saw, and the sums of its squared inputs, inputs and their products."""
    tokens, total = float(counts.sum()), squares.sum(axis=0, dtype=np.float64)
    energy = (squares + _PRIOR_TOKENS * total / tokens) / (counts[:, None] + _PRIOR_TOKENS)
    energy = energy / np.median(total[total > 0] / tokens) + _FLOOR + _PRIOR_TOKENS / tokens
    roots = np.sqrt(np.where(total > 0, total, 1)).astype(np.float32)
    means = np.zeros_like(roots) if sums is None else sums.sum(axis=0)
    return Importance(np.sqrt(energy).astype(np.float32), tokens, roots, means, cross)
