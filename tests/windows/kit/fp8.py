"""E4M3 by its definition, and a small graph for the FP8 windows."""

import json
from contextlib import ExitStack

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader
from gguf.quants import dequantize, quantize

from ggml_flashrt.calibration.scales import scale_of
from ggml_flashrt.calibration.store import TENSOR_SAMPLE_BYTES, overlay_fields
from ggml_flashrt.host.ggml import new_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.encoder import encode_blocks
from kit.judges import distances

# The value of each positive code. Code 127 is NaN.
E4M3 = np.array([code / 512 if code < 8 else (1 + code % 8 / 8) * 2.0 ** (code // 8 - 7) for code in range(127)])
TIES = (E4M3[:-1] + E4M3[1:]) / 2


def nearest(values, scale):
    """By search in the table. A tie goes to the even code."""
    scaled = np.float32(values) * (np.float32(1) / np.float32(scale))
    below, above = (np.searchsorted(TIES, np.abs(scaled), side) for side in ("left", "right"))
    return np.copysign(E4M3[np.where(below % 2, above, below)], scaled).astype(np.float32)


def write_calibration(host, stored, input_scales, weight_scales, path):
    """`stored` has the bytes of each weight."""
    middles = {name: blocks.ravel()[(blocks.size - TENSOR_SAMPLE_BYTES) // 2 :] for name, blocks in stored.items()}
    prints = {name: f"{Probe(host.probe).fnv1a(rest[:TENSOR_SAMPLE_BYTES]):x}" for name, rest in middles.items()}
    path.write_text(json.dumps(overlay_fields(input_scales, weight_scales, prints)))


def pretend_calibration(host, model, path):
    """For a model's NVFP4 layers, with scales that are large enough but not measured."""
    tensors = GGUFReader(model).tensors
    stored = {each.name: each.data for each in tensors if each.tensor_type == Type.NVFP4 and "blk." in each.name}
    write_calibration(host, stored, dict.fromkeys(stored, scale_of(64)), dict.fromkeys(stored, scale_of(2688)), path)


WIDTH, HIDDEN = 576, 448  # neither fills its last panel
SHAPES = {"lone": (196, WIDTH), "gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
INPUT_SCALES = dict.fromkeys(SHAPES, scale_of(3)) | {"down": scale_of(4)}


def stored_weights(kind):
    random = np.random.default_rng(1)
    values = {name: random.standard_normal(shape, np.float32) / shape[1] ** 0.5 for name, shape in SHAPES.items()}
    if kind == Type.NVFP4:
        return {
            name: encode_blocks(rows.ravel(), np.float32(1)).reshape(len(rows), -1) for name, rows in values.items()
        }
    return {name: quantize(rows, kind).view(np.uint8) for name, rows in values.items()}


def input_rows(tokens):
    x = np.random.default_rng(2).standard_normal((tokens, WIDTH), np.float32)
    x[0, :3] = np.inf, -1e30, np.nan
    return x


def calibrate(host, path, kind):
    """Writes a calibration of the weights, and gives their W8A8 product in numpy."""
    stored = stored_weights(kind)
    values = {name: dequantize(blocks, kind) for name, blocks in stored.items()}
    scales = {name: scale_of(np.abs(rows).max()) for name, rows in values.items()}
    write_calibration(host, stored, INPUT_SCALES, scales, path)

    def product(name, x):
        sums = nearest(x, INPUT_SCALES[name]).astype(float) @ nearest(values[name], scales[name]).T
        return sums * INPUT_SCALES[name] * scales[name]

    return product


def are_numpys(product, x, lone, ffn):
    """The tensor cores sum FP8 products to about 14 bits, and that sends a few hidden values to their neighbours."""
    gate = product("gate", x)
    down = product("down", gate / (1 + np.exp(-gate)) * product("up", x))
    return distances(product("lone", x), lone).max() < 1e-3 and distances(down, ffn).max() < 0.04


def compute(kind, token_counts, build):
    """A lone product and an FFN, each time with weights in a new buffer. All are freed at the end, the last first."""
    results = []
    with ExitStack() as graphs:
        for tokens in token_counts:
            graph = graphs.enter_context(new_graph(build))
            weights = {name: graph.weight(blocks, kind) for name, blocks in stored_weights(kind).items()}
            for name, tensor in weights.items():
                graph.call("set_name", tensor, name.encode())
            x = graph.input(input_rows(tokens))
            lone = graph.output(graph.op("mul_mat", weights["lone"], x))
            hidden = graph.op("swiglu_split", *(graph.op("mul_mat", weights[name], x) for name in ("gate", "up")))
            ffn = graph.output(graph.op("dup", graph.op("mul_mat", weights["down"], hidden)))
            graph.allocate()
            for _ in range(3):  # direct, captured and replayed
                graph.compute()
            results.append((graph.read(lone), graph.read(ffn)))
    return results
