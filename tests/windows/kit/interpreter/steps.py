"""Memory, and the steps that several plans share."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

from kit.sketch import F8_E4M3, K_QUANTS


def memory(address, *shape, dtype=np.float32, strides=None):
    dtype = np.dtype(dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    return np.lib.stride_tricks.as_strided(first, shape, strides or np.empty(shape, dtype).strides)


def clear(address, width):
    if address:
        memory(address, width)[...] = 0


def operand_values(operand, count):
    runs, places = np.divmod(np.arange(count), operand["run"])
    if operand["picks"]:
        runs = memory(operand["picks"], runs[-1] + 1, dtype=np.int32)[runs]
    places = runs * operand["stride"] + places * (not operand["spread"])
    return memory(operand["data"], places.max() + 1)[places].astype(float)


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


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def hadamard(x, size):
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (x.reshape(-1, size) @ signs / size**0.5).reshape(x.shape)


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
