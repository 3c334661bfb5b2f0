"""Q, K and V, from their norm to the cache."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Type

from kit.recipes.parts import CACHE_TYPES, WIDTHS, cache_of, norm, project, rotation

ROPE_NORMAL, ROPE_NEOX, ROPE_SECTIONS, ROPE_INTERLEAVED = 0, 2, 8, 40


def _rope(s, heads, positions):
    size = heads.ne[0]
    dims = s.pick(size, size, size // 2)
    factors = s.graph.weight(s.factors(dims // 2)) if s.coin() else None
    scale, extrapolation = s.pick((1.0, 0.0), (0.25, 0.0), (0.25, 1.0))
    mode, base, gain = s.pick(ROPE_NORMAL, ROPE_NEOX), s.pick(1e4, 1e6), s.pick(1.0, 1.3)
    rest = (512, base, scale, extrapolation, gain, 32.0, 1.0)
    if positions.ne[0] == s.tokens:
        node = s.graph.op("rope_ext", heads, positions, factors, dims, mode, *rest)
    else:
        sections = (ctypes.c_int * 4)(*s.pick((11, 11, 10, 0), (3, 2, 2, 1)))
        mode = s.pick(ROPE_SECTIONS, ROPE_INTERLEAVED)
        node = s.graph.op("rope_multi", heads, positions, factors, dims, sections, mode, *rest)
    if dims < size and s.odd("RoPE starts inside the head", 8):
        s.graph.call("rope_set_offset", node, size - dims)
    if s.odd("YaRN's ramp is not rounded", 8):
        s.graph.call("rope_set_truncate", node, False)
    return node


def _store(s, heads, kind):
    width, cells = heads.ne[0] * heads.ne[1], s.tokens + 5
    cache = cache_of(s, np.zeros((cells, width), np.float32), kind)
    rows = s.random.permutation(cells)[: s.tokens].astype(np.int32 if s.odd("32-bit cache rows") else np.int64)
    s.graph.expand(s.graph.op("set_rows", cache, s.op("reshape_2d", heads, width, s.tokens), s.graph.input(rows)))
    s.outputs.append(cache)


def qkv(s):
    size, kv_heads, kind = s.pick(32, 64, 128, 128, 256, 512), s.pick(1, 3), s.pick(*CACHE_TYPES)
    positions = s.graph.input(s.random.integers(900, size=s.tokens * s.pick(1, 1, 4), dtype=np.int32))
    normed, head_norms = norm(s, s.rows(s.tokens, s.width(*WIDTHS))), s.coin()
    gated, k_as_v = (head_norms and s.pick(0, 0, 1) for _ in range(2))
    products = [project(s, normed, size * count) for count in (2 * kv_heads * (1 + gated), kv_heads, kv_heads)]
    products[2] = products[2 - k_as_v]
    if s.coin():
        for product in products:
            s.graph.expand(product)
    lanes = [s.op("reshape_3d", lane, size, lane.ne[0] // size, s.tokens) for lane in products]
    if gated:
        halves = (size, 2 * kv_heads, s.tokens, 8 * size, products[0].nb[1])
        lanes[0], gate = (s.op("view_3d", products[0], *halves, 4 * size * half) for half in (0, 1))
    steps = [lambda x: norm(s, x)] * head_norms + [lambda x: _rope(s, x, positions)] * s.pick(0, 1, 1)
    for step in reversed(steps) if s.odd("RoPE before the norm", 8) else steps:
        lanes[:2] = map(step, lanes[:2])
    if k_as_v or s.pick(0, 0, 1):
        lanes[2] = s.op("rms_norm", lanes[2], 1e-6)
    if size >= 64 and kind in (Type.Q8_0, Type.Q4_0):
        lanes = [rotation(s, lane, each) for lane, each in zip(lanes, (size, size, 64), strict=True)]
    for index in s.pick((0, 1, 2), (0, 2, 1)):
        s.graph.expand(lanes[index])
    _store(s, lanes[1], kind)
    _store(s, lanes[2], kind)
    s.output(s.graph.op("neg", lanes[0]))
    if gated:
        s.output(s.graph.op("neg", s.graph.op("cont", gate)))
