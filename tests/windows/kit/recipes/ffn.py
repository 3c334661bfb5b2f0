"""Dense and routed feed-forward blocks."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

from kit.recipes.parts import WIDTHS, given_ids, merge, norm, project, project_experts, vector
from kit.sketch import ACTIVATIONS

POOL_MAX, POOL_AVERAGE = 0, 1


def _activated(s, project):
    """The hidden rows of an FFN. All of a sketch's have the same kind of activation, unless by chance."""
    kind = s.pick(*ACTIVATIONS, "reglu") if s.odd("another activation") else s.activation
    gate = project()
    if kind == "relu_squared":
        return s.op("sqr", s.op("relu", gate))
    up = project()
    if s.odd("gate and up in turn"):
        s.graph.expand(up)
    if kind == "swiglu_oai":
        return s.op(kind, gate, up, *((1.7, 1.0) if s.odd("another slope and limit", 8) else (1.702, 7.0)))
    return s.op(f"{kind}_split", gate, up)


def _dense(s, x):
    hidden = s.width(*WIDTHS)
    return project(s, _activated(s, lambda: project(s, x, hidden)), x.ne[0])


def dense_ffn(s):
    x = s.rows(s.tokens, s.width(*WIDTHS))
    s.output(merge(s, _dense(s, norm(s, x) if s.pick(0, 1, 1) else x), x))


def _route(s, x, experts, slots):
    matrix = s.floats(experts, x.ne[0]) / np.float32(x.ne[0] ** 0.5)
    kind = Type.F16 if s.odd("an F16 router") else s.pick(Type.F32, Type.BF16)
    logits = s.op("mul_mat", s.graph.weight(quantize(matrix, kind).view(np.uint8), kind), x)
    if s.pick(0, 0, 1):
        logits = s.op("add", logits, vector(s, s.floats(experts), s.tokens))
    if s.pick(0, 0, 0, 1):
        scores = s.graph.expand(s.op("reshape_3d", logits, 1, experts, s.tokens))
        ids = s.op("argsort_top_k", logits, slots)
        chosen = s.op("reshape_2d", s.op("get_rows", scores, ids), slots, s.tokens)
        return ids, s.graph.expand(s.op("reshape_3d", s.op("soft_max", chosen), 1, slots, s.tokens))
    if s.odd("another gating function"):
        scores = s.pick(lambda: s.op("exp", logits), lambda: s.op("soft_max_ext", logits, None, 2.0, 0.0))()
    else:
        scores = s.op(s.pick("sigmoid", "soft_max"), logits)
    ranked = s.op("add", scores, vector(s, s.floats(experts) / 4, s.tokens)) if s.coin() else scores
    ids = s.op("argsort_top_k", ranked, slots)
    if s.odd("the runners-up are chosen"):
        ids = s.op("view_2d", s.op("argsort", ranked, 1), slots, s.tokens, 4 * experts, 4)
    if s.odd("the lowest scores are chosen"):
        ids = s.op("view_2d", s.op("argsort", ranked, 0), slots, s.tokens, 4 * experts, 0)
    weights = s.op("get_rows", s.op("reshape_3d", scores, 1, experts, s.tokens), ids)
    if s.coin():
        weights = s.op("reshape_2d", weights, slots, s.tokens)
        total = s.op("clamp", s.op("sum_rows", weights), s.pick(1e-4, 2.0), 0.1 if s.odd("a capped sum") else np.inf)
        weights = s.op("reshape_3d", s.op("div", weights, total), 1, slots, s.tokens)
    if s.coin():
        weights = s.op("scale_bias", weights, 2.5, 0.5 if s.odd("shifted weights") else 0.0)
    return ids, s.graph.expand(weights)


def _rescale_factor(s, hidden):
    pool = POOL_AVERAGE if s.odd("a mean for the amax") else POOL_MAX
    amax = s.op("pool_1d", s.op("abs", hidden), pool, hidden.ne[0], hidden.ne[0], 0)
    exponent = s.op("ceil", s.op("scale", s.op("log", s.op("scale", amax, 1 / 1024)), float(1 / np.log(2))))
    return s.op("exp", s.op("scale", s.op("clamp", exponent, 0.0, 127.0), float(np.log(2))))


def _sum_slots(s, weighted):
    width, slots, tokens = weighted.ne[:3]
    order = s.random.integers(slots, size=slots) if s.odd("other slots are summed") else range(slots)
    views = [s.op("view_2d", weighted, width, tokens, weighted.nb[2], int(slot) * weighted.nb[1]) for slot in order]
    total, *others = map(s.graph.expand, views)
    for view in others:
        total = s.graph.expand(s.op("add", total, view))
    return total


def moe_ffn(s):
    if s.tokens == 1 and s.format in (Type.F32, Type.F16, Type.BF16):  # stock would use its tensor cores
        s.format = s.pick(Type.Q8_0, Type.MXFP4, Type.Q4_K, s.format)
    width, hidden_width, experts, slots = s.width(64, 192), s.width(64, 128), s.pick(8, 16, 32, 12), s.pick(2, 3, 6)
    residual = s.rows(s.tokens, width)
    if s.pick(0, 0, 0, 0, 1):
        eps = s.pick(1e-6, 0.5)
        own = s.op("mul", s.op("scale", s.op("rms_norm", residual, eps), 0.7), s.graph.weight(s.factors(width)))
        ids, weights = _route(s, own, experts, slots)
        x = norm(s, residual, None if s.odd("the two norms differ") else eps)
    elif s.pick(0, 1, 1, 1):
        x = norm(s, residual)
        ids, weights = _route(s, x, experts, slots)
    else:
        x = s.rows(s.tokens, width)
        ids, weights = given_ids(s, experts, slots), s.computed(s.factors(s.tokens, slots, 1))
    rescaled = s.activation == "swiglu" and s.coin()
    gain = s.pick(1.0, 40.0) if rescaled else 1.0
    stacked = s.op("reshape_3d", x, width, 1, s.tokens)
    hidden = _activated(s, lambda: project_experts(s, stacked, hidden_width, experts, ids, gain))
    factor = _rescale_factor(s, hidden) if rescaled else None
    down_input = s.op("div", hidden, factor) if rescaled else hidden
    out = project_experts(s, down_input, width, experts, ids, 1 / gain**2, (0,) * (15 if rescaled else 2) + (1,))
    if rescaled and not s.odd("the rescale is not undone"):
        out = s.op("mul", out, factor)
    total = _sum_slots(s, s.graph.expand(s.op("mul", out, weights)))
    if s.coin():
        shared = _dense(s, x)
        if s.coin():
            gate = s.op("mul_mat", s.graph.weight(s.floats(1, width) / np.float32(width**0.5)), x)
            shared = s.op("mul", shared, s.op("sigmoid", gate))
        total = s.op("add", total, shared)
    s.output(merge(s, total, residual))
