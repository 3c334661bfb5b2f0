"""Products that stand alone, and what follows Q, K and V head by head."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

from kit.interpreter.steps import given_ids, hadamard, memory, merge, normalize, project, project_experts, unit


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
