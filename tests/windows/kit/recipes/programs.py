"""Runs of small row-wise nodes."""

import numpy as np

from kit.recipes.parts import rotation, vector


def _operand(s, x):
    width, heads = x.ne[:2]
    shapes = ((s.tokens, heads, width), (width,), (width,), (heads, width), (1,), (s.tokens, heads, 1), (heads, 1))
    values = s.factors(*s.pick(*shapes))
    return s.strided(s.computed(values)) if s.coin() else s.graph.weight(values)


def _row_step(s, x, depth):
    def branch():
        return _row_steps(s, s.rows(*x.ne[2::-1]), s.pick(1, 2), depth + 1)

    def weighed():
        return s.op("mul", s.op("rms_norm", s.strided(x), s.pick(1e-6, 0.5)), vector(s, s.factors(x.ne[0]), x.ne[1]))

    steps = [
        lambda: s.op(s.pick("add", "mul"), x, _operand(s, x)),
        lambda: s.op(s.pick("silu", "sigmoid", "tanh"), x),
        lambda: s.op("scale_bias", x, 0.6, s.pick(0.0, 0.5)),
        lambda: s.op("rms_norm", x, 1e-6),
        weighed,
        lambda: s.op("add", weighed(), _operand(s, x)),
        *[lambda: s.op(s.pick("add", "mul"), x, branch())] * (depth < 2),
        *[lambda: rotation(s, x, s.pick(64, 128))] * (x.ne[0] % 128 == 0),
    ]
    return s.pick(*steps)()


def _row_steps(s, x, count, depth=0):
    for _ in range(count):
        x = _row_step(s, x, depth)
    return x


def rows(s):
    width, heads = s.pick(4, 30, 64, 128, 128, 576, 2816, 5376), s.pick(1, 1, 3)
    start = s.pick("rows", "rows", "gathered", "halves")
    if start == "gathered":
        picks = s.graph.input(s.random.integers(7, size=s.tokens * heads, dtype=np.int32))
        x = s.op("reshape_3d", s.op("get_rows", s.rows(7, width), picks), width, heads, s.tokens)
    elif start == "halves":
        whole = s.rows(s.tokens, heads, 2 * width)
        x = s.op("cont", s.op("view_3d", whole, width, heads, s.tokens, *whole.nb[1:3], 4 * width))
    else:
        x = s.rows(s.tokens, heads, width)
    s.output(_row_steps(s, x, s.pick(1, 2, 4, 9)))
