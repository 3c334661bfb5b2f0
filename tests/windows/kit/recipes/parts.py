"""The runs of nodes that several recipes share."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

WIDTHS = (64, 128, 192, 576)
CACHE_TYPES = (Type.F16, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)
IS_HADAMARD = 1  # ggml_op_hint


def vector(s, values, tokens):
    """A norm's weight or a bias, which ggml would also repeat or take row by row."""
    if s.odd("one value for a row", 1):
        return s.graph.weight(values[:1])
    if s.odd("a row for each token", 1):
        return s.graph.weight(s.factors(tokens, len(values)))
    return s.graph.input(values) if s.odd("an input for a weight", 1) else s.graph.weight(values)


def norm(s, x, eps=None):
    normed = s.op("rms_norm", s.strided(x), eps or s.pick(1e-6, 0.5))
    return s.op("mul", normed, vector(s, s.factors(x.ne[0]), x.ne[1]))


def project(s, x, rows):
    def scale(out):
        return s.op("mul", out, s.graph.weight(s.factors(rows if s.odd("a scale for each row") else 1)))

    def bias(out):
        return s.op("add", out, vector(s, s.floats(rows), x.ne[1]))

    def adapter(out):
        thin = s.op("mul_mat", s.graph.weight(s.floats(4, x.ne[0]) / 16), x)
        return s.op("add", out, s.op("scale", s.op("mul_mat", s.graph.weight(s.floats(rows, 4)), thin), 0.5))

    steps = [scale] * s.pick(0, 1, 1) + [adapter] * s.odd("a LoRA adapter") + [bias] * s.pick(0, 0, 1)
    out = s.op("mul_mat", s.matrix(rows, x.ne[0]), s.strided(x))
    for step in reversed(steps) if s.odd("bias before scale") else steps:
        out = step(out)
    return out


def given_ids(s, experts, slots):
    ids = np.argsort(s.floats(s.tokens, experts)).astype(np.int32)
    if s.odd("all tokens on one expert"):
        ids[:, 0], ids[:, 1:] = 0, np.arange(1, experts)
    if s.odd("one expert twice in a token"):
        ids[:, slots - 1] = ids[:, 0]
    if s.coin():
        return s.graph.input(ids[:, :slots])
    return s.graph.expand(s.op("view_2d", s.graph.input(ids), slots, s.tokens, 4 * experts, 0))


def project_experts(s, x, rows, experts, ids, gain=1.0, biases=(0, 0, 0, 1)):
    def chosen():
        return given_ids(s, experts, ids.ne[0]) if s.odd("other ids", 2) else ids

    out = s.op("mul_mat_id", s.matrix(experts, rows, x.ne[0]), s.strided(x), chosen())
    if gain != 1 or s.pick(0, 0, *(1,) * (4 if s.format == Type.NVFP4 else 1)):
        scales = s.op("reshape_3d", s.graph.weight(gain * s.factors(experts)), 1, experts, 1)
        out = s.op("mul", out, s.op("get_rows", s.op("repeat_4d", scales, 1, experts, s.tokens, 1), chosen()))
    return s.op("add_id", out, s.graph.weight(s.floats(experts, rows)), chosen()) if s.pick(*biases) else out


def merge(s, branch, residual):
    if s.odd("no residual"):
        return branch
    if s.odd("one residual row for all tokens"):
        residual = s.rows(1, branch.ne[0])
    if s.pick(0, 0, 1):
        branch = s.op("scale_bias", branch, 0.22, s.pick(0.0, 0.5))
    return s.op("add", branch, s.strided(residual))


def rotation(s, x, size):
    """As the host turns what goes into a quantized cache."""
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], np.float32)
    rows = s.op("reshape_2d", x, size, int(np.prod(x.ne)) // size)
    node = s.graph.op("mul_mat", s.graph.weight(signs / np.float32(size**0.5)), rows)
    s.graph.call("mul_mat_set_hint", node, IS_HADAMARD)
    return s.op("reshape_4d", node, *x.ne)


def cache_of(s, values, kind):
    kind = Type.F32 if s.odd("an F32 cache") else kind
    return s.graph.weight(quantize(values, kind).view(np.uint8), kind)
