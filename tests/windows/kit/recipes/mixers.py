"""Recurrent mixers: the gated delta net and Mamba-2."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from kit.recipes.parts import WIDTHS, norm, project

KEY_SIZE = 128


class Memory:
    """The host's recurrent cells. A sequence may start from any row: its own, another's, a snapshot or zeros."""

    def __init__(self, s):
        self.s = s
        self.sequences = s.pick(*(count for count in (1, 1, 2, 3, 7, 9) if s.tokens % count == 0))
        self.steps, self.slots = s.tokens // self.sequences, s.pick(1, 1, 4)
        self.cells, self.head = self.sequences + 2, s.pick(0, 1)
        own = self.head + np.arange(self.sequences)
        others = s.random.integers(self.slots * self.cells, size=self.sequences)
        self.sources = s.graph.input(np.where(s.random.random(self.sequences) < 0.5, own, others).astype(np.int32))
        self.zeroed = s.pick(None, None, self.head)

    def table(self, width):
        s = self.s
        cache = s.graph.weight(s.floats(self.slots * self.cells, width))
        s.outputs.append(cache)
        if self.zeroed is not None:
            row = s.graph.op("view_1d", cache, width, 4 * width * self.zeroed)
            s.graph.expand(s.graph.op("fill_inplace", row, 1.0 if s.odd("a state starts from ones") else 0.0))
        return cache

    def gather(self, width):
        cache = self.table(width)
        return cache, self.s.graph.expand(self.s.op("get_rows", cache, self.sources))

    def window(self, cache, history, fresh):
        """The history and the new tokens. Their ends go back to the cache."""
        s, channels, row = self.s, fresh.ne[0], cache.nb[1]
        taps = history.ne[0] // channels
        joined = s.op(
            "concat", s.op("reshape_3d", history, taps, channels, self.sequences), s.op("transpose", fresh), 0
        )
        last = self.steps - s.odd("an earlier history is kept")
        if self.slots == 1:
            ends = s.graph.op("view_3d", joined, taps, channels, self.sequences, *joined.nb[1:3], 4 * last)
            cells = s.graph.op("view_2d", cache, taps * channels, self.sequences, row, self.head * row)
            s.graph.expand(s.graph.op("cpy", ends, cells))
            return joined
        kept = min(self.steps, self.slots)
        order = s.graph.op("scale_bias", s.graph.op("arange", 0.0, float(self.slots), 1.0), -1.0, self.slots - 1.0)
        order = s.graph.op("view_1d", s.graph.op("cast", order, int(Type.I32)), kept, 4 * (self.slots - kept))
        ends = s.graph.op(
            "view_4d", joined, taps, kept, channels, self.sequences, 4, *joined.nb[1:3], 4 * (last - kept + 1)
        )
        shape = (taps, self.slots, channels, self.sequences)
        cells = s.graph.op("view_4d", cache, *shape, self.cells * row, 4 * taps, row, self.head * row)
        s.graph.expand(s.graph.op("set_rows", cells, ends, order))
        return joined

    def keep(self, cache, scan, columns):
        s, row = self.s, cache.nb[1]
        shape = (cache.ne[0], self.sequences, min(self.steps, self.slots))
        states = s.graph.op("view_3d", scan, *shape, row, row * self.sequences, 4 * s.tokens * columns)
        s.graph.expand(
            s.graph.op("cpy", states, s.graph.op("view_3d", cache, *shape, row, self.cells * row, self.head * row))
        )

    def heads(self, rows, size, count, first, stride=None):
        stride = stride or rows.nb[1]
        shape = (size, count, self.steps, self.sequences)
        return self.s.graph.op("view_4d", rows, *shape, 4 * size, stride, stride * self.steps, 4 * first)

    def by_sequence(self, rows):
        return self.s.op("reshape_3d", rows, rows.ne[0], self.steps, self.sequences)


def _convolve(s, window, taps, biased):
    x = s.op("ssm_conv", window, s.graph.weight(s.floats(window.ne[1], taps) / 2))
    return s.op("silu", s.op("add", x, s.graph.weight(s.floats(window.ne[1]))) if biased else x)


def delta_net(s, product):
    """`product(rows)` is a new product of the layer's normed input."""
    memory, groups, taps = Memory(s), s.pick(1, 2), 3 if s.odd("three taps") else 4
    heads, size = groups * s.pick(2, 4, 4), 64 if s.odd("heads of 64") else KEY_SIZE
    mixed = product((2 * groups + heads) * size)
    window = memory.window(*memory.gather((taps - 1) * mixed.ne[0]), memory.by_sequence(mixed))
    cache, state = memory.gather(heads * size * size)
    x, eps = _convolve(s, window, taps, s.odd("a bias")), 1e-8
    queries, keys = (
        s.op(
            "scale",
            s.op("rms_norm", memory.heads(x, size, groups, first), eps),
            size**-0.5 * (1 + s.odd("a longer key")),
        )
        for first in (0, groups * size)
    )
    rates = s.op("softplus", s.op("add", memory.by_sequence(product(heads)), s.graph.weight(s.floats(heads))))
    each_head = (1, heads, memory.steps, memory.sequences)
    rates = s.op("reshape_4d", s.op("mul", rates, s.graph.weight(-s.factors(heads) / 4)), *each_head)
    strengths = s.op("sigmoid", s.op("reshape_4d", product(heads), *each_head))
    state = s.op("reshape_4d", state, size, size, heads, memory.sequences)
    values = memory.heads(x, size, heads, 2 * groups * size)
    scan = s.graph.op("gated_delta_net", queries, keys, values, rates, strengths, state, memory.slots)
    memory.keep(cache, scan, heads * size)
    read = s.op("rms_norm", memory.heads(scan, size, heads, 0), 1e-6)
    read = s.op("mul", read, s.graph.weight(s.factors(size)))
    return s.op("mul", read, s.op("silu", s.op("reshape_4d", product(heads * size), *read.ne)))


def mamba(s, product):
    memory, groups, taps = Memory(s), s.pick(1, 2), 3 if s.odd("three taps") else 4
    heads, size = s.pick((4 * groups, 64), (4 * groups, 32), (4 * groups, 96), (4, 128))
    columns = heads * size
    channels = columns + 2 * groups * KEY_SIZE
    history = memory.gather((taps - 1) * channels)
    rows = memory.by_sequence(product(columns + channels + heads))

    def part(first, width):
        return s.graph.op("view_3d", rows, width, memory.steps, memory.sequences, *rows.nb[1:3], 4 * first)

    window = memory.window(*history, part(columns, channels))
    cache = memory.table(columns * KEY_SIZE)
    x = _convolve(s, window, taps, s.pick(0, 1, 1))
    values = memory.heads(x, size, heads, 0)
    keys, queries = (memory.heads(x, KEY_SIZE, groups, columns + half * groups * KEY_SIZE) for half in (0, 1))
    rates = s.op("add", s.op("cont", part(columns + channels, heads)), s.graph.weight(s.floats(heads)))
    states, decay = s.graph.op("reshape_4d", cache, KEY_SIZE, size, heads, cache.ne[1]), -s.factors(heads, 1) / 4
    scan = s.graph.op(
        "ssm_scan", states, values, rates, s.graph.weight(decay), keys, queries, memory.sources, memory.slots
    )
    memory.keep(cache, scan, columns)
    read = s.op(
        "add", memory.heads(scan, size, heads, 0, 4 * columns), s.op("mul", values, s.graph.weight(s.floats(heads, 1)))
    )
    gated = s.op("swiglu_split", s.op("cont", memory.heads(rows, size, heads, 0)), read)
    normed = s.op(
        "rms_norm", s.op("reshape_4d", gated, columns // groups, groups, memory.steps, memory.sequences), 1e-5
    )
    return s.op("mul", normed, s.graph.weight(s.factors(groups, columns // groups)))


def mixer(s):
    normed = s.graph.expand(norm(s, s.rows(s.tokens, s.width(*WIDTHS))))
    s.output(s.graph.op("neg", s.pick(delta_net, mamba)(s, lambda rows: project(s, normed, rows))))
