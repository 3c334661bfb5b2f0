"""NVFP4 with the least error in a product's output, given the second moments H of its input.

A row's errors e cost e H e'. With H = (I + U) D (I + U)' and U strictly upper triangular, that is the sum of
D[k] (e[k] + e[:k] U[:k, k])², so each column in turn is rounded towards the value that cancels the errors before it.
This is GPTQ's error feedback, written as in QuIP's LDLQ.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ggml_flashrt.models import nvfp4
from ggml_flashrt.models.encoder import candidate_scales, nearest_values
from ggml_flashrt.models.nvfp4 import GROUP


@dataclass(frozen=True)
class Span:
    """Adjacent columns that exchange errors. All but `columns` is for inputs of unit size, in the order of rounding."""

    columns: np.ndarray
    within: np.ndarray  # for each group, its block of U
    between: np.ndarray  # row k holds what the errors of earlier groups add to the target of column k
    costs: np.ndarray  # D


def plan_spans(correlations: Iterable[np.ndarray], sizes: np.ndarray) -> list[Span]:
    """Factor the diagonal blocks of the inputs' correlation matrix. `sizes` has each input's root mean square."""
    spans, start = [], 0
    for correlation in correlations:
        width = len(correlation)
        order = _largest_first(sizes[start : start + width])
        upper = np.linalg.cholesky(correlation[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
        pivots = upper.diagonal()
        panels = (upper / pivots).T.reshape(-1, GROUP, width)
        blocks = np.stack([panel[:, at : at + GROUP] for at, panel in zip(range(0, width, GROUP), panels, strict=True)])
        between = (np.linalg.inv(blocks) @ panels).reshape(width, width)
        spans.append(Span(start + order, np.tril(blocks, -1), between, pivots**2))
        start += width
    return spans


def _largest_first(sizes: np.ndarray) -> np.ndarray:
    """An order that keeps groups whole. The first columns have the most others left to make up for their errors."""
    groups = sizes.reshape(-1, GROUP)
    columns = np.argsort(-groups, axis=1) + GROUP * np.arange(len(groups))[:, None]
    return columns[np.argsort(-np.square(groups).sum(axis=1))].ravel()


def encode_rows(rows: np.ndarray, scale: np.float32, spans: Iterable[Span], sizes: np.ndarray) -> np.ndarray:
    """The NVFP4 blocks that, multiplied by `scale`, act most like `rows` on inputs with these `sizes`."""
    columns = np.divide(rows.T, scale, order="C")
    codes = np.empty(columns.shape, np.uint8)
    scale_bytes = np.empty((len(columns) // GROUP, len(rows)), np.uint8)
    for span in spans:
        errors = np.empty((len(span.columns), len(rows)), np.float32)  # times the size of their input
        for start, within in zip(range(0, len(errors), GROUP), span.within, strict=True):
            turn = slice(start, start + GROUP)
            group = span.columns[turn]
            exact, size = columns[group], sizes[group, None]
            targets = exact + span.between[turn, :start] @ errors[:start] / size
            chosen, values = _round_group(targets, within * size.T / size, span.costs[turn] * size[:, 0] ** 2)
            errors[turn] = (exact - values * nvfp4.SCALES[chosen]) * size
            codes[group] = nvfp4.nearest_code(values)
            scale_bytes[group[0] // GROUP] = chosen
    return nvfp4.pack(scale_bytes.T, codes.T)


def _round_group(targets: np.ndarray, within: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's scale byte and E2M1 values. Every candidate scale is judged after its own feedback."""
    candidates = candidate_scales(np.abs(targets))
    scales = nvfp4.SCALES[candidates]
    errors = (targets[:, None] / scales).reshape(GROUP, -1)  # a column holds its target until it is rounded
    values, misses = np.empty_like(errors), np.empty_like(errors)
    for column in range(GROUP):
        wanted = errors[column] + within[column, :column] @ errors[:column]
        values[column] = rounded = nearest_values(wanted)
        errors[column] -= rounded
        np.subtract(wanted, rounded, out=misses[column])
    misses *= misses
    best = ((costs @ misses).reshape(scales.shape) * scales * scales).argmin(axis=0)
    rows = np.arange(len(best))
    return candidates[best, rows], values.reshape(GROUP, *scales.shape)[:, best, rows]
