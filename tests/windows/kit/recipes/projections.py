"""A product that stands alone, with its norm or its residual."""

import numpy as np

from kit.recipes.parts import WIDTHS, given_ids, merge, norm, project, project_experts

LONG_WIDTHS = (1024, 1856, 2048, 2880, 4096, 5376, 9280)  # around the turns of stock's threads, and in slices


def projection(s):
    width = s.width(*WIDTHS)
    rows = s.pick(width, width, 1, 52, 56, 203)
    x = s.rows(s.tokens, width)
    residual = x if rows == width and s.coin() else s.rows(s.tokens, rows)
    out = project(s, x, rows)
    s.output(merge(s, out, residual) if s.coin() else out)


def long_projection(s):
    rows, x = s.pick(8, 56, 136), s.rows(s.tokens, s.width(*LONG_WIDTHS))
    s.output(merge(s, project(s, x, rows), s.rows(s.tokens, rows)))


def expert_projection(s):
    experts = s.pick(3, 8, 40)
    slots = s.pick(1, 2, 3, experts)
    x = s.rows(s.tokens, s.pick(1, slots), s.width(64, 192))
    rows = s.pick(4, 52, 56, 67)
    s.trips_cuda |= s.tokens == 1 and rows % 4 != 0  # it writes past one slot's rows into the next slot's
    s.output(project_experts(s, x, rows, experts, given_ids(s, experts, slots)))


def skewed_prefill(kind, experts, slots, s):
    """Two tokens in three have the first expert. The rows end inside a tile, and the width inside a piece."""
    s.fix(150, kind)
    scores = s.floats(s.tokens, experts)
    scores[50:, 0] = -np.inf
    ids = s.graph.input(np.argsort(scores).astype(np.int32)[:, :slots])
    s.output(project_experts(s, s.rows(s.tokens, s.pick(1, slots), s.width(448)), 20, experts, ids))


def head(s):
    normed = norm(s, s.rows(s.tokens, s.width(*WIDTHS)))
    if s.coin():
        s.output(normed)
    s.output(project(s, normed, s.pick(256, 259)))
