"""Attention over a cache."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from kit.matchings import LARGEST_BATCHED
from kit.recipes.parts import CACHE_TYPES, cache_of


def _cache(s, kind, streams, cells, heads, size):
    if s.coin():
        return cache_of(s, s.floats(streams, heads, cells, size), kind)
    whole = cache_of(s, s.floats(streams, cells + s.pick(0, 8), heads, size), kind)
    return s.op("permute", s.op("view_4d", whole, size, heads, cells, streams, *whole.nb[1:], 0), 0, 2, 1, 3)


def _batch(s):
    """Sequences, and the queries of each."""
    if s.tokens == 1 or s.tokens > LARGEST_BATCHED:
        return (1, 1) if s.tokens == 1 else s.pick((1, s.tokens), (2, 70))
    if s.coin():
        return min(s.tokens, 9), 1
    return s.pick(1, 1, 2, 3), s.pick(17, 40) if s.odd("more queries than a draft has", 8) else s.pick(2, 4, 5, 9, 16)


def _mask(s, sequences, queries, cells):
    """Scattered cells, or as the host makes it: each query sees one cell more, back to the start of a window."""
    if s.coin():
        hidden = s.random.random((sequences, 1, queries, cells)) < s.pick(0.2, 0.9)
    else:
        own = s.random.integers(cells - queries + 1, size=(sequences, 1, 1, 1)) + np.arange(queries)[:, None]
        back = own - np.arange(cells)
        hidden = (back < 0) | (back >= s.pick(cells, cells, 100))
    return s.graph.input(np.where(hidden, -np.inf, 0).astype(np.float16))


def attention(s):
    sequences, queries = _batch(s)
    s.tokens = sequences * queries
    size, kinds, cap = 96 if s.odd("heads of 96") else s.pick(64, 128), [Type.F16] * 2, 0.0
    if s.pick(0, 1, 1, 1) if s.tokens <= LARGEST_BATCHED else s.odd("prefill with another cache or a soft cap", 16):
        size, kinds = s.pick(size, size, 256, 512), [s.pick(*CACHE_TYPES)] * 2
        kinds[1] = s.pick(kinds[0], kinds[0], s.pick(*CACHE_TYPES))
        cap = s.pick(0.0, 0.0, 0.0, 0.0, 1.0, 30.0)
    elif s.tokens > LARGEST_BATCHED:
        size = s.pick(size, 256)
    s.trips_cuda |= cap != 0 and size < 128
    cells = 320 if s.odd("an unpadded cache") else s.pick(256, 512, 1280 if sequences * size <= 768 else 256)
    kv_heads = s.pick(1, 2)
    heads, unified = kv_heads * s.pick(1, 2, 3, 8, 12), s.coin()
    q = s.op("permute", s.strided(s.rows(sequences, queries, heads, size)), 0, 2, 1, 3)
    k, v = (_cache(s, kind, 1 if unified else sequences, cells, kv_heads, size) for kind in kinds)
    mask = _mask(s, 1 if s.odd("one mask for all sequences") and not unified else sequences, queries, cells)
    parameters = (s.pick(0.05, 0.125), 8.0 if s.odd("ALiBi") else 0.0, cap)
    if unified:
        rows = s.graph.input(np.argsort(s.floats(sequences, cells)).astype(np.int32))
        out = s.graph.op("flash_attn_ext_rows", q, k, v, mask, rows, *parameters)
    else:
        out = s.graph.op("flash_attn_ext", q, k, v, mask, *parameters)
    if s.coin():
        s.graph.call("flash_attn_ext_add_sinks", out, s.graph.weight(s.floats(heads) + 4))
    s.output(out)


def plain_attention(s, size, queries, cells, sequences=1, heads=32, kv_heads=4):
    s.tokens = sequences * queries
    q = s.graph.op("permute", s.graph.input(s.floats(sequences, queries, heads, size)), 0, 2, 1, 3)
    k, v = (s.graph.weight(s.floats(sequences, kv_heads, cells, size).astype(np.float16)) for _ in range(2))
    mask = s.graph.input(np.zeros((sequences, 1, queries, cells), np.float16))
    s.output(s.graph.op("flash_attn_ext", q, k, v, mask, 0.125, 0.0, 0.0))


def many_long_sequences(s, sequences=72):
    """Attention whose partial sums exceed the 32 MiB that it takes at once."""
    plain_attention(s, 128, 1, 4096, sequences, heads=64, kv_heads=1)
