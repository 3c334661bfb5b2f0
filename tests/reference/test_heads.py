"""What Qwen3.5, Gemma 4 and quantized caches add to the stage qkrope."""

import ctypes

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

TOKENS, WIDTH, HEADS = 8, 192, 2
BASE, DIMS, SECTIONS = 1e4, 64, (11, 11, 10, 0)
ROPE_SECTIONS, ROPE_INTERLEAVED = 8, 40
V_ROTATION = 64
CACHE_TYPES = (Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)


def hadamard(stages, x, size):
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], np.float32)
    return stages.cpu("mul_mat", x.shape, signs / np.float32(size**0.5), x.reshape(-1, size))


def new_rope(stages, interleaved):
    positions = stages.random.integers(900, size=4 * TOKENS, dtype=np.int32)
    rope = {"positions": positions, "tokens": TOKENS, "sections": SECTIONS, "interleaved": interleaved, "neox": True}
    return rope | {"dims": DIMS, "theta_scale": BASE ** (-2 / DIMS), "freq_scale": 1.0, "attn_factor": 1.0}


def turn(stages, x, rope, fault):
    mode = ROPE_INTERLEAVED if rope["interleaved"] != (fault == "other order of sections") else ROPE_SECTIONS
    positions = np.tile(rope["positions"][:TOKENS], 4) if fault == "one position" else rope["positions"]
    operands = (positions, None, DIMS, (ctypes.c_int * 4)(*SECTIONS), mode, 4096, BASE, 1.0, 0.0, 1.0, 32.0, 1.0)
    return stages.cpu.each("rope_multi", x, *operands)


def store(stages, ops, heads, kind, fault):
    rows = quantize(heads.reshape(TOKENS, -1), kind).view(np.uint8)
    if fault == "a few steps":  # in the low bits of the last value
        last = -2 if kind in (Type.F16, Type.BF16) else -1
        rows[-1, last] ^= 8 if kind == Type.F16 else 4
    cache = np.zeros((2 * TOKENS, rows.shape[1]), np.uint8)
    cache_rows = stages.random.permutation(len(cache))[:TOKENS]
    stored = cache.copy()
    stored[cache_rows] = rows
    stages.write(cache, stored)
    return ops | {"out": cache, "cache_rows": cache_rows, "cache_row_bytes": cache.strides[0], "cache_type": kind}


def qkv(stages, size=256, kind=Type.Q8_0, interleaved=True, fault=None):
    """Each head of Q is followed by its gate. K also serves as V, which has a norm with no weight."""
    x, norm, rope = stages.floats(TOKENS, WIDTH), stages.new_norm(WIDTH), new_rope(stages, interleaved)
    matrices = [stages.new_matrix(rows, WIDTH) for rows in (2 * HEADS * size, HEADS * size)]
    traced, rounded = stages.stage(stages.norm(x, norm))
    products = [stages.project(matrix, rounded) for matrix in matrices]
    q, k = (
        products[0].reshape(TOKENS, HEADS, 2, size)[:, :, int(fault == "gate")],
        products[1].reshape(TOKENS, -1, size),
    )

    lanes = [{"head_size": size, "norm": stages.new_norm(size), "rope": rope} for _ in "qk"]
    heads = [turn(stages, stages.norm(each, ops["norm"]), rope, fault) for each, ops in zip((q, k), lanes, strict=True)]
    lanes.append({"head_size": size, "norm": {"eps": 0.01}, "bare_norm": True})
    v = heads[1] if fault == "finished K as V" else k
    heads.append(v if fault == "no norm of V" else stages.cpu.each("rms_norm", v, 0.01))
    if kind in (Type.Q8_0, Type.Q4_0):
        for lane, rotation in enumerate((size, size, V_ROTATION)):
            lanes[lane]["rotation"] = rotation
            if fault != "no rotation":
                heads[lane] = hadamard(stages, heads[lane], size if fault == "V rotated whole" else rotation)

    lanes[0] |= {"gap": size, "out": np.zeros_like(heads[0])}
    stages.write(lanes[0]["out"], heads[0])
    lanes[1:] = store(stages, lanes[1], heads[1], kind, fault), store(stages, lanes[2], heads[2], kind, None)
    stages.write(rope["positions"], 0)
    plan = {"tokens": TOKENS, "x": x, "norm": norm, "matrices": matrices, "has_heads": True}
    return plan | {"heads": {"ops": lanes}, "sources": [0, 1, 1]}, {"input": traced, "products": products}


@pytest.mark.parametrize("kind", CACHE_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("size", "interleaved"), [(64, False), (128, True), (256, True), (512, False)])
def test_agrees_with_the_cpu(stages, kind, size, interleaved):
    report = stages.judge(*qkv(stages, size, kind, interleaved))
    assert [report[f"heads-{lane}"]["checked"] for lane in (1, 2, 3)] == [TOKENS * HEADS * size] * 3
    assert [stage["bad"] for stage in report.values()] == [0] * 7


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("fault", "lanes"),
    [
        ("gate", "1"),
        ("one position", "12"),
        ("other order of sections", "12"),
        ("no norm of V", "3"),
        ("finished K as V", "3"),
        ("no rotation", "123"),
        ("V rotated whole", "3"),
    ],
)
def test_a_fault_is_red_in_its_own_lanes(stages, kind, fault, lanes):
    assert stages.red(*qkv(stages, kind=kind, fault=fault)) == {f"heads-{lane}" for lane in lanes}


@pytest.mark.parametrize("kind", CACHE_TYPES, ids=lambda kind: kind.name)
def test_the_allowance_for_storing_hides_no_value_that_is_a_few_steps_off(stages, kind):
    assert stages.red(*qkv(stages, kind=kind, fault="a few steps")) == {"heads-2"}
