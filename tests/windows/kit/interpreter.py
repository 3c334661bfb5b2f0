"""What a plan means, in numpy. It stands in for the kernels, and works on the graph's own memory."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quant_shape_to_byte_shape, quantize

from kit.sketch import F8_E4M3, K_QUANTS


def memory(address, *shape, dtype=np.float32, strides=None):
    dtype = np.dtype(dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    return np.lib.stride_tricks.as_strided(first, shape, strides or np.empty(shape, dtype).strides)


def rounded(x, kind):
    """As ggml's CPU backend rounds the input of a product with such weights, so that what differs is the plan."""
    if kind in K_QUANTS:
        blocks = x.reshape(*x.shape[:-1], -1, 256)
        steps = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), 1e-30) / 127
        return (np.rint(blocks / steps) * steps).reshape(x.shape)
    kind = Type.F32 if kind == F8_E4M3 else kind if kind in (Type.F32, Type.F16, Type.BF16) else Type.Q8_0
    return dequantize(quantize(x.astype(np.float32), kind), kind).astype(float)


def decoded(data, kind):
    if kind != F8_E4M3:
        return dequantize(data, Type(kind))
    bits = (data.astype(np.uint16) & 0x80) << 8 | (data.astype(np.uint16) & 0x7F) << 7
    return bits.view(np.float16).astype(np.float32) * 256


def unit(x, eps):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def normalize(norm, x):
    return unit(x, norm["eps"]) * memory(norm["weight"], x.shape[-1]) if norm["weight"] else x


def project(matrix, x, expert=0):
    rows, kind = matrix["rows"], matrix["format"]
    weights = decoded(memory(matrix["data"], expert + 1, rows, matrix["row_bytes"], dtype=np.uint8)[expert], kind)
    out = rounded(x, kind) @ weights.T
    if matrix["scale"]:
        out *= memory(matrix["scale"], expert + 1)[expert]
    return out + memory(matrix["bias"], expert + 1, rows)[expert] if matrix["bias"] else out


def project_experts(matrix, x, ids):
    x = np.broadcast_to(x, (*ids.shape, matrix["width"]))
    out = np.empty((*ids.shape, matrix["rows"]))
    for expert in np.unique(ids).tolist():
        out[ids == expert] = project(matrix, x[ids == expert], expert)
    return out


def given_ids(given, tokens):
    return memory(given["ids"], tokens, given["slots"], dtype=np.int32, strides=(4 * given["stride"], 4))


def merge(plan, values):
    if plan["scaled"]:
        values = values * plan["affine"]["factor"] + plan["affine"]["offset"]
    if plan["residual"]:
        values = values + memory(plan["residual"], *values.shape)
    memory(plan["out"], *values.shape)[...] = values


def run_projection(plan):
    matrix, tokens, given = plan["matrix"], plan["tokens"], plan["given"]
    x = memory(plan["x"], tokens, given["slots"] if plan["row_per_slot"] else 1, matrix["width"])
    merge(plan["merge"], project_experts(matrix, x, given_ids(given, tokens)) if given["ids"] else project(matrix, x))


def _axes(rope, pairs):
    if not rope["tokens"]:
        return 0 * pairs
    sections = np.array(rope["sections"])
    places = pairs % sections.sum()
    if rope["interleaved"]:
        return np.where(places < 3 * sections[places % 3], places % 3, 3)
    return np.arange(4).repeat(sections)[places]


def hadamard(x, size):
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (x.reshape(-1, size) @ signs / size**0.5).reshape(x.shape)


def rotate(rope, heads):
    if not rope["positions"]:
        return heads
    pairs = np.arange(rope["dims"] // 2)
    positions = memory(rope["positions"], 4 if rope["tokens"] else 1, len(heads), dtype=np.int32)
    angles = positions[_axes(rope, pairs)].T[:, None] * rope["theta_scale"] ** pairs
    if rope["freq_factors"]:
        angles /= memory(rope["freq_factors"], len(pairs))
    low, high = rope["ramp"]
    unscaled = rope["ext_factor"] * (1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1))
    gain = rope["attn_factor"] * (1 - 0.1 * np.log(rope["freq_scale"]) if rope["ext_factor"] else 1)
    real, imaginary = (pairs, pairs + len(pairs)) if rope["neox"] else (2 * pairs, 2 * pairs + 1)
    turns = gain * np.exp(1j * angles * (unscaled + (1 - unscaled) * rope["freq_scale"]))
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * turns
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads


def finish_heads(ops, rows):
    tokens = len(rows)
    heads = rows.reshape(tokens, -1, ops["head_size"] + ops["gap"])[..., : ops["head_size"]].copy()
    heads = unit(heads, ops["norm"]["eps"]) if ops["bare_norm"] else normalize(ops["norm"], heads)
    rows = hadamard(rotate(ops["rope"], heads), ops["rotation"] or 1).reshape(tokens, -1)
    if ops["cache_rows"]:
        cells, strides = memory(ops["cache_rows"], tokens, dtype=np.int64), (ops["cache_row_bytes"], 1)
        stored = quantize(rows.astype(np.float32), Type(ops["cache_type"])).view(np.uint8)
        memory(ops["out"], cells.max() + 1, stored.shape[1], dtype=np.uint8, strides=strides)[cells] = stored
    else:
        memory(ops["out"], *rows.shape)[...] = rows


def run_heads(plan):
    ops = plan["ops"][0]
    finish_heads(ops, memory(plan["in"][0], plan["tokens"], plan["heads"][0], ops["head_size"]).astype(float))


def run_normed(plan):
    tokens = plan["tokens"]
    x = normalize(plan["norm"], memory(plan["x"], tokens, plan["matrices"][0]["width"]).astype(float))
    if plan["normed"]:
        memory(plan["normed"], *x.shape)[...] = x
    products = [project(matrix, x) for matrix in plan["matrices"] if matrix["data"]]
    for product, address in zip(products, plan["products"], strict=False):
        if address:
            memory(address, *product.shape)[...] = product
    for source, ops in zip(plan["sources"], plan["heads"]["ops"], strict=True):
        if ops["out"]:
            finish_heads(ops, products[source])


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def route(gating, logits):
    scores = {"sigmoid": sigmoid, "softmax": softmax, "softmax_of_chosen": np.array}[gating["score"]](logits)
    ranked = scores + memory(gating["bias"], gating["experts"]) if gating["bias"] else scores
    ids = np.argsort(-ranked, kind="stable")[:, : gating["slots"]]
    weights = np.take_along_axis(scores, ids, axis=1)
    if gating["score"] == "softmax_of_chosen":
        weights = softmax(weights)
    if gating["normalize"]:
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), gating["least_sum"])
    return ids, weights * gating["factor"]


def hidden_rows(activation, matrices, times):
    """`times(matrix)` is a product of the FFN's input."""
    gate, kind = times(matrices[0]), activation["kind"]
    if kind == "relu_squared":
        return gate.clip(min=0) ** 2
    up = times(matrices[1])
    if kind == "clamped_swiglu":
        gate, up = gate.clip(max=activation["limit"]), up.clip(-activation["limit"], activation["limit"]) + 1
        return up * gate * sigmoid(activation["alpha"] * gate)
    return up * gate * sigmoid(gate if kind == "swiglu" else np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3))


def run_ffn(plan):
    """The amax rescale is left out, as it cancels."""
    tokens, slots, router = plan["tokens"], plan["gating"]["slots"], plan["router"]
    raw = memory(plan["x"], tokens, plan["routed" if slots else "dense"][0]["width"]).astype(float)
    x = normalize(plan["norm"], raw)
    if plan["normed"]:
        memory(plan["normed"], *x.shape)[...] = x
    total = 0
    if plan["dense"][0]["data"]:
        total = hidden_rows(plan["activation"], plan["dense"], lambda matrix: project(matrix, x))
        total = project(plan["dense"][2], total) if plan["dense"][2]["data"] else total
    if router["shared_gate"]:
        total *= sigmoid(project(router["weights"] | {"data": router["shared_gate"], "rows": 1, "bias": 0}, x))
    if slots:
        if router["weights"]["data"]:
            own = plan["norm"] | {"weight": router["norm_weight"] or plan["norm"]["weight"]}
            ids, weights = route(plan["gating"], project(router["weights"], normalize(own, raw) * router["gain"]))
        else:
            ids, weights = given_ids(plan["given"], tokens), memory(plan["given_weights"], tokens, slots)
        hidden = hidden_rows(
            plan["activation"], plan["routed"], lambda matrix: project_experts(matrix, x[:, None], ids)
        )
        total += (project_experts(plan["routed"][2], hidden, ids) * weights[..., None]).sum(axis=1)
    merge(plan["merge"], total)
    if (aside := plan["aside"])["out"]:
        clear(aside["zeroed"], aside["from"]["run"])
        memory(aside["out"], aside["values"])[...] = operand_values(aside["from"], aside["values"])


def clear(address, width):
    if address:
        memory(address, width)[...] = 0


def operand_values(operand, count):
    runs, places = np.divmod(np.arange(count), operand["run"])
    if operand["picks"]:
        runs = memory(operand["picks"], runs[-1] + 1, dtype=np.int32)[runs]
    places = runs * operand["stride"] + places * (not operand["spread"])
    return memory(operand["data"], places.max() + 1)[places].astype(float)


def run_rows(plan):
    x = held = None
    for step in plan["steps"][: plan["count"]]:
        operand = operand_values(step["operand"], plan["values"]) if step["operand"]["data"] else held
        factor, offset = step["affine"]["factor"], step["affine"]["offset"]
        match step["op"]:
            case "load":
                x, held = operand, x
            case "add":
                x = x + operand
            case "mul" | "mul_add":
                x = x * operand
            case "scale":
                x = x * factor + offset
            case "norm":
                x = unit(x.reshape(-1, plan["width"]), offset).ravel()
            case "rotate":
                x = hadamard(x, step["size"]) * factor * step["size"] ** 0.5
            case name:
                x = {"silu": silu, "sigmoid": sigmoid, "tanh": np.tanh}[name](x)
    memory(plan["out"], len(x))[...] = x


def _mixer_inputs(plan):
    """The mixed channels, the gate, the rates and the strengths, as [sequence][step][value]."""
    if plan["x"]:
        x = normalize(plan["norm"], memory(plan["x"], plan["tokens"], plan["matrices"][0]["width"]).astype(float))
        found = [project(matrix, x) for matrix in plan["matrices"]]
    else:
        widths = (plan["history"]["width"] // 3, plan["heads"] * plan["head_size"], plan["heads"])
        found = [
            memory(slab["data"], plan["tokens"], width, strides=(4 * slab["stride"], 4)).astype(float)
            for slab, width in zip(plan["inputs"], widths, strict=False)
        ]
    return [each.reshape(plan["sequences"], -1, each.shape[-1]) for each in (*found, found[-1])[:4]]


def run_recurrent(plan):
    sequences, heads, size, groups = (plan[key] for key in ("sequences", "heads", "head_size", "groups"))
    mamba, sources = plan["kind"] == "mamba", memory(plan["sources"], sequences, dtype=np.int32)
    mixed, gate, rates, strengths = _mixer_inputs(plan)
    steps, channels = mixed.shape[1:]

    def start(rows):
        clear(rows["zeroed"], rows["width"])
        return memory(rows["cache"], sources.max() + 1, rows["width"])[sources].astype(float)

    def keep(rows, back, values):
        if back < plan["snapshots"]:
            memory(rows["out"] + 4 * back * rows["snapshot_stride"], *values.shape)[...] = values

    history = memory(plan["gathered"], sequences, 3 * channels) if plan["gathered"] else start(plan["history"])
    window = np.concatenate([history.reshape(sequences, channels, 3), mixed.swapaxes(1, 2)], axis=2)
    state = start(plan["state"]).reshape(sequences, heads, size, 128)
    rates = np.logaddexp(0, rates + memory(plan["rate_bias"], heads))
    group_of = np.arange(heads) // (heads // groups) if mamba else np.arange(heads) % groups
    read = np.empty((sequences, steps, heads, size))
    for step in range(steps):
        x = (window[..., step : step + 4] * memory(plan["taps"], channels, 4)).sum(axis=2)
        x = silu(x + memory(plan["tap_bias"], channels) if plan["tap_bias"] else x)
        query, key = (
            x[:, first : first + 128 * groups].reshape(sequences, groups, 1, 128)[:, group_of]
            for first in (plan["first_query"], plan["first_key"])
        )
        value = x[:, plan["first_value"] :][:, : heads * size].reshape(sequences, heads, size)
        state = state * np.exp(rates[:, step] * memory(plan["decay"], heads))[..., None, None]
        if mamba:
            state += (value * rates[:, step, :, None])[..., None] * key
            read[:, step] = (state * query).sum(axis=3) + value * memory(plan["skip"], heads, 1)
        else:
            query, key = (unit(each, plan["unit_eps"]) * plan["unit_scale"] for each in (query, key))
            state += ((value - (state * key).sum(axis=3)) * sigmoid(strengths[:, step, :, None]))[..., None] * key
            read[:, step] = (state * query).sum(axis=3) / 128**0.5
        keep(plan["history"], steps - 1 - step, window[..., step + 1 : step + 4].reshape(sequences, -1))
        keep(plan["state"], steps - 1 - step, state.reshape(sequences, -1))
    gate = silu(gate).reshape(-1, plan["norm_width"])
    out = unit(read.reshape(gate.shape) * (gate if mamba else 1), plan["out_norm"]["eps"]) * (1 if mamba else gate)
    out = out.reshape(-1, plan["norm_weights"]) * memory(plan["out_norm"]["weight"], plan["norm_weights"])
    memory(plan["out"], *out.shape)[...] = out


def _heads_of(plan, cache, sequence):
    """A sequence's keys or values, as [head][mask column][head_size]."""
    cells = np.arange(plan["cells"])
    if plan["rows"]:
        cells = memory(plan["rows"], plan["sequences"], len(cells), dtype=np.int32)[sequence].clip(min=0)
    kind, strides = Type(cache["type"]), (cache["head_stride"], cache["cell_stride"], 1)
    shape = quant_shape_to_byte_shape((plan["kv_heads"], cells.max() + 1, plan["head_size"]), kind)
    heads = memory(cache["data"] + sequence * cache["sequence_stride"], *shape, dtype=np.uint8, strides=strides)
    return dequantize(heads[:, cells].copy(), kind).astype(float).repeat(plan["heads"] // plan["kv_heads"], axis=0)


def run_attention(plan):
    sequences, queries, heads, size = (plan[key] for key in ("sequences", "queries", "heads", "head_size"))
    strides = [4 * plan[f"q_{axis}_stride"] for axis in ("sequence", "head", "query")]
    q = memory(plan["q"], sequences, heads, queries, size, strides=(*strides, 4)).copy()
    strides = (2 * plan["mask_stride"], 2 * plan["mask_query_stride"], 2)
    masks = memory(plan["mask"], sequences, queries, plan["cells"], dtype=np.float16, strides=strides).copy()
    sinks = np.exp(memory(plan["sinks"], heads, 1, 1)) if plan["sinks"] else 0
    for sequence, out in enumerate(memory(plan["out"], sequences, queries, heads, size)):
        keys, values = (_heads_of(plan, plan[cache], sequence) for cache in "kv")
        powers = np.exp(plan["scale"] * q[sequence] @ keys.swapaxes(1, 2) + masks[sequence])
        out[...] = (powers / (powers.sum(axis=2, keepdims=True) + sinks) @ values).swapaxes(0, 1)


# By a field that tells each kind of plan from the later ones.
RUNNERS = {
    "state": run_recurrent,
    "steps": run_rows,
    "matrix": run_projection,
    "matrices": run_normed,
    "ops": run_heads,
    "routed": run_ffn,
    "q": run_attention,
}


def run_with_windows(graph, backend, matching):
    """Compute a graph as the hook would: each match by its plan, and the other nodes on ggml's `backend`."""
    done = 0
    for match in matching.matches:
        if match.first >= done:  # a stage repeats its window
            graph.compute(backend, range(done, match.first))
            run = next(run for key, run in RUNNERS.items() if key in match.plan)
            run(match.plan)
            done = match.last + 1
    graph.compute(backend, range(done, len(matching.nodes)))
