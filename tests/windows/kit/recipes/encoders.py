"""The layers of vision towers and of diffusion transformers."""

from gguf import GGMLQuantizationType as Type

from kit.recipes.parts import merge, norm, project, vector


def _shifted_norm(s, x):
    if s.pick(0, 0, 0, 1):
        return norm(s, x)
    kind = s.pick("norm", "rms_norm")
    weighted = s.op("mul", s.op(kind, s.strided(x), 1e-6), vector(s, s.factors(x.ne[0]), s.tokens))
    return s.op("add", weighted, vector(s, s.floats(x.ne[0]), s.tokens)) if s.pick(0, 1, 1, 1) else weighted


def _ffn(s, x):
    hidden, normed = s.pick(s.width(64, 320), 200) if s.format == Type.BF16 else s.width(64), _shifted_norm(s, x)
    first = project(s, normed, hidden)
    activated = s.pick(
        lambda: s.op("gelu", first),
        lambda: s.op("sqr", s.op("relu", first)),
        lambda: s.op("geglu_split", first, project(s, normed, hidden)),
    )()
    branch = project(s, activated, x.ne[0])
    return merge(s, s.op("mul", branch, s.graph.weight(s.factors(x.ne[0]))) if s.coin() else branch, x)


def patches(s):
    """Attention with no mask over each view's patches, and its projection."""
    s.format, (views, count) = s.pick(Type.BF16, Type.Q8_0), s.pick((1, 129), (3, 50), (2, 256), (1, 333), (2, 64))
    s.tokens, heads, size = views * count, 8, 80 if s.odd("heads of 80") else 72
    q, k, v = (s.op("permute", s.rows(views, count, each, size), 0, 2, 1, 3) for each in (heads, *[s.pick(8, 2)] * 2))
    halves = (s.graph.op("cast", each, Type.F16) for each in (k, v))
    out = s.graph.op("flash_attn_ext", q, *halves, None, size**-0.5, 0.0, 0.0)
    s.output(project(s, s.graph.op("reshape_2d", out, heads * size, s.tokens), 64))


def encoder(s):
    """An FFN, whose residual may have a gate, then a norm and its projections."""
    s.format, s.tokens = s.pick(Type.BF16, Type.BF16, Type.Q8_0), s.pick(1, 4, 9, 17, 50, 130)
    x = s.computed(s.floats(s.tokens, s.pick(64, 192, 1152, 4160 if s.tokens < 50 else 128)) + s.pick(0, 3))
    normed = _shifted_norm(s, _ffn(s, x))
    for rows in (64, 32, 24)[: s.pick(1, 3)]:
        s.output(project(s, normed, rows))
