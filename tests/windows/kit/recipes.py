"""The nodes that each matcher looks for, in the order in which llama.cpp makes them. `s` is a `Sketch`."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

from kit.mixers import delta_net, mamba
from kit.sketch import ACTIVATIONS

WIDTHS = (64, 128, 192, 576)
LONG_WIDTHS = (1024, 1856, 2048, 2880, 4096, 5376, 9280)  # around the turns of stock's threads, and in slices
POOL_MAX, POOL_AVERAGE = 0, 1
ROPE_NORMAL, ROPE_NEOX, ROPE_SECTIONS, ROPE_INTERLEAVED = 0, 2, 8, 40
CACHE_TYPES = (Type.F16, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)
IS_HADAMARD = 1  # ggml_op_hint


def _vector(s, values, tokens):
    """A norm's weight or a bias, which ggml would also repeat or take row by row."""
    if s.odd("one value for a row", 1):
        return s.graph.weight(values[:1])
    if s.odd("a row for each token", 1):
        return s.graph.weight(s.factors(tokens, len(values)))
    return s.graph.input(values) if s.odd("an input for a weight", 1) else s.graph.weight(values)


def _norm(s, x, eps=None):
    normed = s.op("rms_norm", s.strided(x), eps or s.pick(1e-6, 0.5))
    return s.op("mul", normed, _vector(s, s.factors(x.ne[0]), x.ne[1]))


def _project(s, x, rows):
    def scale(out):
        return s.op("mul", out, s.graph.weight(s.factors(rows if s.odd("a scale for each row") else 1)))

    def bias(out):
        return s.op("add", out, _vector(s, s.floats(rows), x.ne[1]))

    def adapter(out):
        thin = s.op("mul_mat", s.graph.weight(s.floats(4, x.ne[0]) / 16), x)
        return s.op("add", out, s.op("scale", s.op("mul_mat", s.graph.weight(s.floats(rows, 4)), thin), 0.5))

    steps = [scale] * s.pick(0, 1, 1) + [adapter] * s.odd("a LoRA adapter") + [bias] * s.pick(0, 0, 1)
    out = s.op("mul_mat", s.matrix(rows, x.ne[0]), s.strided(x))
    for step in reversed(steps) if s.odd("bias before scale") else steps:
        out = step(out)
    return out


def _given_ids(s, experts, slots):
    ids = np.argsort(s.floats(s.tokens, experts)).astype(np.int32)
    if s.odd("all tokens on one expert"):
        ids[:, 0], ids[:, 1:] = 0, np.arange(1, experts)
    if s.odd("one expert twice in a token"):
        ids[:, slots - 1] = ids[:, 0]
    if s.coin():
        return s.graph.input(ids[:, :slots])
    return s.graph.expand(s.op("view_2d", s.graph.input(ids), slots, s.tokens, 4 * experts, 0))


def _project_experts(s, x, rows, experts, ids, gain=1.0, biases=(0, 0, 0, 1)):
    def chosen():
        return _given_ids(s, experts, ids.ne[0]) if s.odd("other ids", 2) else ids

    out = s.op("mul_mat_id", s.matrix(experts, rows, x.ne[0]), s.strided(x), chosen())
    if gain != 1 or s.pick(0, 0, *(1,) * (4 if s.format == Type.NVFP4 else 1)):
        scales = s.op("reshape_3d", s.graph.weight(gain * s.factors(experts)), 1, experts, 1)
        out = s.op("mul", out, s.op("get_rows", s.op("repeat_4d", scales, 1, experts, s.tokens, 1), chosen()))
    return s.op("add_id", out, s.graph.weight(s.floats(experts, rows)), chosen()) if s.pick(*biases) else out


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
    return _project(s, _activated(s, lambda: _project(s, x, hidden)), x.ne[0])


def _merge(s, branch, residual):
    if s.odd("no residual"):
        return branch
    if s.odd("one residual row for all tokens"):
        residual = s.rows(1, branch.ne[0])
    if s.pick(0, 0, 1):
        branch = s.op("scale_bias", branch, 0.22, s.pick(0.0, 0.5))
    return s.op("add", branch, s.strided(residual))


def projection(s):
    width = s.width(*WIDTHS)
    rows = s.pick(width, width, 1, 52, 56, 203)
    x = s.rows(s.tokens, width)
    residual = x if rows == width and s.coin() else s.rows(s.tokens, rows)
    out = _project(s, x, rows)
    s.output(_merge(s, out, residual) if s.coin() else out)


def long_projection(s):
    rows, x = s.pick(8, 56, 136), s.rows(s.tokens, s.width(*LONG_WIDTHS))
    s.output(_merge(s, _project(s, x, rows), s.rows(s.tokens, rows)))


def expert_projection(s):
    experts = s.pick(3, 8, 40)
    slots = s.pick(1, 2, 3, experts)
    x = s.rows(s.tokens, s.pick(1, slots), s.width(64, 192))
    rows = s.pick(4, 52, 56, 67)
    s.trips_cuda |= s.tokens == 1 and rows % 4 != 0  # it writes past one slot's rows into the next slot's
    s.output(_project_experts(s, x, rows, experts, _given_ids(s, experts, slots)))


def dense_ffn(s):
    x = s.rows(s.tokens, s.width(*WIDTHS))
    s.output(_merge(s, _dense(s, _norm(s, x) if s.pick(0, 1, 1) else x), x))


def head(s):
    normed = _norm(s, s.rows(s.tokens, s.width(*WIDTHS)))
    if s.coin():
        s.output(normed)
    s.output(_project(s, normed, s.pick(256, 259)))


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


def rotation(s, x, size):
    """As the host turns what goes into a quantized cache."""
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], np.float32)
    rows = s.op("reshape_2d", x, size, int(np.prod(x.ne)) // size)
    node = s.graph.op("mul_mat", s.graph.weight(signs / np.float32(size**0.5)), rows)
    s.graph.call("mul_mat_set_hint", node, IS_HADAMARD)
    return s.op("reshape_4d", node, *x.ne)


def _cache_of(s, values, kind):
    kind = Type.F32 if s.odd("an F32 cache") else kind
    return s.graph.weight(quantize(values, kind).view(np.uint8), kind)


def _store(s, heads, kind):
    width, cells = heads.ne[0] * heads.ne[1], s.tokens + 5
    cache = _cache_of(s, np.zeros((cells, width), np.float32), kind)
    rows = s.random.permutation(cells)[: s.tokens].astype(np.int32 if s.odd("32-bit cache rows") else np.int64)
    s.graph.expand(s.graph.op("set_rows", cache, s.op("reshape_2d", heads, width, s.tokens), s.graph.input(rows)))
    s.outputs.append(cache)


def qkv(s):
    size, kv_heads, kind = s.pick(32, 64, 128, 128, 256, 512), s.pick(1, 3), s.pick(*CACHE_TYPES)
    positions = s.graph.input(s.random.integers(900, size=s.tokens * s.pick(1, 1, 4), dtype=np.int32))
    normed, head_norms = _norm(s, s.rows(s.tokens, s.width(*WIDTHS))), s.coin()
    gated, k_as_v = (head_norms and s.pick(0, 0, 1) for _ in range(2))
    products = [_project(s, normed, size * count) for count in (2 * kv_heads * (1 + gated), kv_heads, kv_heads)]
    products[2] = products[2 - k_as_v]
    if s.coin():
        for product in products:
            s.graph.expand(product)
    lanes = [s.op("reshape_3d", lane, size, lane.ne[0] // size, s.tokens) for lane in products]
    if gated:
        halves = (size, 2 * kv_heads, s.tokens, 8 * size, products[0].nb[1])
        lanes[0], gate = (s.op("view_3d", products[0], *halves, 4 * size * half) for half in (0, 1))
    steps = [lambda x: _norm(s, x)] * head_norms + [lambda x: _rope(s, x, positions)] * s.pick(0, 1, 1)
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


def _route(s, x, experts, slots):
    matrix = s.floats(experts, x.ne[0]) / np.float32(x.ne[0] ** 0.5)
    kind = Type.F16 if s.odd("an F16 router") else s.pick(Type.F32, Type.BF16)
    logits = s.op("mul_mat", s.graph.weight(quantize(matrix, kind).view(np.uint8), kind), x)
    if s.pick(0, 0, 1):
        logits = s.op("add", logits, _vector(s, s.floats(experts), s.tokens))
    if s.pick(0, 0, 0, 1):
        scores = s.graph.expand(s.op("reshape_3d", logits, 1, experts, s.tokens))
        ids = s.op("argsort_top_k", logits, slots)
        chosen = s.op("reshape_2d", s.op("get_rows", scores, ids), slots, s.tokens)
        return ids, s.graph.expand(s.op("reshape_3d", s.op("soft_max", chosen), 1, slots, s.tokens))
    if s.odd("another gating function"):
        scores = s.pick(lambda: s.op("exp", logits), lambda: s.op("soft_max_ext", logits, None, 2.0, 0.0))()
    else:
        scores = s.op(s.pick("sigmoid", "soft_max"), logits)
    ranked = s.op("add", scores, _vector(s, s.floats(experts) / 4, s.tokens)) if s.coin() else scores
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
        x = _norm(s, residual, None if s.odd("the two norms differ") else eps)
    elif s.pick(0, 1, 1, 1):
        x = _norm(s, residual)
        ids, weights = _route(s, x, experts, slots)
    else:
        x = s.rows(s.tokens, width)
        ids, weights = _given_ids(s, experts, slots), s.computed(s.factors(s.tokens, slots, 1))
    rescaled = s.activation == "swiglu" and s.coin()
    gain = s.pick(1.0, 40.0) if rescaled else 1.0
    stacked = s.op("reshape_3d", x, width, 1, s.tokens)
    hidden = _activated(s, lambda: _project_experts(s, stacked, hidden_width, experts, ids, gain))
    factor = _rescale_factor(s, hidden) if rescaled else None
    down_input = s.op("div", hidden, factor) if rescaled else hidden
    out = _project_experts(s, down_input, width, experts, ids, 1 / gain**2, (0,) * (15 if rescaled else 2) + (1,))
    if rescaled and not s.odd("the rescale is not undone"):
        out = s.op("mul", out, factor)
    total = _sum_slots(s, s.graph.expand(s.op("mul", out, weights)))
    if s.coin():
        shared = _dense(s, x)
        if s.coin():
            gate = s.op("mul_mat", s.graph.weight(s.floats(1, width) / np.float32(width**0.5)), x)
            shared = s.op("mul", shared, s.op("sigmoid", gate))
        total = s.op("add", total, shared)
    s.output(_merge(s, total, residual))


def _cache(s, kind, streams, cells, heads, size):
    if s.coin():
        return _cache_of(s, s.floats(streams, heads, cells, size), kind)
    whole = _cache_of(s, s.floats(streams, cells + s.pick(0, 8), heads, size), kind)
    return s.op("permute", s.op("view_4d", whole, size, heads, cells, streams, *whole.nb[1:], 0), 0, 2, 1, 3)


def attention(s):
    sequences, queries = (min(s.tokens, 9), 1) if s.tokens <= 128 else s.pick((1, s.tokens), (2, 70))
    if s.odd("few queries in each sequence"):
        queries = 3
    size, kinds = 96 if s.odd("heads of 96") else s.pick(64, 128), [Type.F16] * 2
    if s.tokens == 1 or s.odd("a batch with another cache"):
        size, kinds = s.pick(size, 64, 128, 256, 512), [s.pick(*CACHE_TYPES)] * 2
        kinds[1] = s.pick(kinds[0], kinds[0], s.pick(*CACHE_TYPES))
    cells = 320 if s.odd("an unpadded cache") else s.pick(256, 512)
    kv_heads = s.pick(1, 2)
    heads, unified = kv_heads * s.pick(1, 3, 8), s.coin()
    q = s.op("permute", s.strided(s.rows(sequences, queries, heads, size)), 0, 2, 1, 3)
    k, v = (_cache(s, kind, 1 if unified else sequences, cells, kv_heads, size) for kind in kinds)
    masks = (1 if s.odd("one mask for all sequences") and not unified else sequences, 1, queries, cells)
    mask = s.graph.input(np.where(s.random.random(masks) < s.pick(0.2, 0.9), -np.inf, 0).astype(np.float16))
    parameters = (s.pick(0.05, 0.125), 8.0 if s.odd("ALiBi") else 0.0, 1.0 if s.odd("a soft cap") else 0.0)
    s.trips_cuda |= parameters[2] != 0 and size != 128
    if unified:
        rows = s.graph.input(np.argsort(s.floats(sequences, cells)).astype(np.int32))
        out = s.graph.op("flash_attn_ext_rows", q, k, v, mask, rows, *parameters)
    else:
        out = s.graph.op("flash_attn_ext", q, k, v, mask, *parameters)
    if s.coin():
        s.graph.call("flash_attn_ext_add_sinks", out, s.graph.weight(s.floats(heads) + 4))
    s.output(out)


def mixer(s):
    normed = s.graph.expand(_norm(s, s.rows(s.tokens, s.width(*WIDTHS))))
    s.output(s.graph.op("neg", s.pick(delta_net, mamba)(s, lambda rows: _project(s, normed, rows))))


def _operand(s, x):
    width, heads = x.ne[:2]
    shapes = ((s.tokens, heads, width), (width,), (width,), (heads, width), (1,), (s.tokens, heads, 1), (heads, 1))
    values = s.factors(*s.pick(*shapes))
    return s.strided(s.computed(values)) if s.coin() else s.graph.weight(values)


def _row_step(s, x, depth):
    def branch():
        return _row_steps(s, s.rows(*x.ne[2::-1]), s.pick(1, 2), depth + 1)

    def weighed():
        return s.op("mul", s.op("rms_norm", s.strided(x), s.pick(1e-6, 0.5)), _vector(s, s.factors(x.ne[0]), x.ne[1]))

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


# With the one-token names of the windows that each must reach in all three forms.
RECIPES = {
    projection: ("matvec", "oproj"),
    long_projection: ("oproj",),
    expert_projection: ("matvec_id",),
    dense_ffn: ("denseffn",),
    head: ("lmhead",),
    qkv: ("qkv", "qkrope"),
    moe_ffn: ("moeffn", "router"),
    attention: ("attn",),
    rows: ("rows",),
    mixer: ("recurrent",),
}


def many_long_sequences(s, sequences=72):
    """Attention whose partial sums exceed the 32 MiB that it takes at once."""
    s.tokens, cells, size = sequences, 4096, 128
    q = s.graph.op("permute", s.graph.input(s.floats(sequences, 1, 64, size)), 0, 2, 1, 3)
    k, v = (s.graph.weight(s.floats(sequences, 1, cells, size).astype(np.float16)) for _ in range(2))
    mask = s.graph.input(np.zeros((sequences, 1, 1, cells), np.float16))
    s.output(s.graph.op("flash_attn_ext", q, k, v, mask, 0.125, 0.0, 0.0))
