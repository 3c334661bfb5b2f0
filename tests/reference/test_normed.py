import ctypes

import numpy as np
import pytest

TOKENS, WIDTH, HEAD_SIZE, HEADS = 12, 192, 64, (4, 2, 2)
BASE, CONTEXT, BETAS = 1e4, 4096, (32.0, 1.0)
NORMAL, NEOX = 0, 2
PLAIN = {"dims": HEAD_SIZE, "neox": False, "freq_scale": 1.0, "ext_factor": 0.0, "attn_factor": 1.0}
YARN = {"neox": True, "freq_scale": 0.25, "ext_factor": 1.0, "attn_factor": 1.1}


def new_rope(stages, first_position=500, factors=False, **changes):
    rope = PLAIN | changes
    ramp = (ctypes.c_float * 2)()
    stages.cpu.call("rope_yarn_corr_dims", rope["dims"], CONTEXT, BASE, *BETAS, True, ramp)
    return rope | {
        "positions": np.arange(first_position, first_position + TOKENS, dtype=np.int32),
        "freq_factors": 1 + np.abs(stages.floats(rope["dims"] // 2)) if factors else None,
        "theta_scale": float(np.float32(BASE) ** np.float32(-2 / rope["dims"])),
        "ramp": list(ramp),
    }


def turn(stages, x, rope):
    operands = (rope["positions"], rope["freq_factors"], rope["dims"], NEOX if rope["neox"] else NORMAL, CONTEXT, BASE)
    return stages.cpu.each(
        "rope_ext", x, *operands, rope["freq_scale"], rope["ext_factor"], rope["attn_factor"], *BETAS
    )


def qkv(stages, rope, fault=None, wrong_rope=None):
    """Q gets a norm and RoPE, K the same and a cache, and V only a cache."""
    x, norm = stages.floats(TOKENS, WIDTH), stages.new_norm(WIDTH)
    matrices = [stages.new_matrix(heads * HEAD_SIZE, WIDTH) for heads in HEADS]
    cache_rows = stages.random.permutation(3 * TOKENS)[:TOKENS]
    traced, rounded = stages.stage(stages.norm(x, norm | {"eps": 0.0} if fault == "eps" else norm))
    products = [stages.project(matrix, rounded, fault=fault if matrix is matrices[1] else None) for matrix in matrices]
    lanes = []
    for lane, product in enumerate(products):
        ops, heads = {"head_size": HEAD_SIZE}, product.reshape(TOKENS, -1, HEAD_SIZE)
        if lane < 2:
            ops |= {"norm": stages.new_norm(HEAD_SIZE), "rope": rope}
            heads = turn(stages, stages.norm(heads, ops["norm"]), rope | (wrong_rope or {}))
        if lane == 0:
            ops["out"] = np.zeros_like(heads)
            stages.write(ops["out"], heads, fault)
        else:
            cache = np.zeros((3 * TOKENS, product.shape[1] + 8), np.float16)
            ops |= {"out": cache, "cache_rows": cache_rows, "cache_row_bytes": cache.strides[0]}
            stored = cache.copy()
            stored[cache_rows[::-1] if fault == "row" else cache_rows, :-8] = heads.reshape(TOKENS, -1)
            stages.write(cache, stored)
        lanes.append(ops)
    for operand in (x, cache_rows, rope["positions"]):
        stages.write(operand, 0)
    plan = {"tokens": TOKENS, "x": x, "norm": norm, "matrices": matrices, "heads": {"ops": lanes}, "has_heads": True}
    return plan, {"input": traced, "products": products}


@pytest.mark.parametrize(
    "form",
    [{}, {"neox": True}, {"dims": 32}, {"neox": True, "dims": 48}, {"factors": True}, {"freq_scale": 0.5}, YARN],
)
@pytest.mark.parametrize("first_position", [0, 100_000])
def test_heads_agree_with_the_cpu(stages, form, first_position):
    report = stages.judge(*qkv(stages, new_rope(stages, first_position, **form)))
    assert [name for name, stage in report.items() if stage["optional"]] == ["heads-1", "heads-2", "heads-3"]
    assert [stage["bad"] for stage in report.values()] == [0] * 8


@pytest.mark.parametrize(
    ("fault", "red"),
    [("eps", {"norm"}), ("scale", {"product-2"}), ("nan", {"heads-1"}), ("row", {"heads-2", "heads-3"})],
)
def test_a_fault_is_red_in_its_own_stage(stages, fault, red):
    assert stages.red(*qkv(stages, new_rope(stages), fault)) == red


@pytest.mark.parametrize(
    "wrong",
    [
        {"neox": False},
        {"ext_factor": 0.0},
        {"attn_factor": 1.105},
        {"freq_factors": None},
        {"positions": np.arange(100_001, 100_001 + TOKENS, dtype=np.int32)},
        {"freq_scale": 0.25002},
    ],
)
def test_the_allowance_for_angles_hides_no_wrong_rope(stages, wrong):
    rope = new_rope(stages, 100_000, factors=True, **YARN)
    assert stages.red(*qkv(stages, rope, wrong_rope=wrong)) == {"heads-1", "heads-2"}


@pytest.mark.parametrize(("fault", "red"), [(None, set()), ("nan", {"product-1"})])
def test_a_head_whose_normed_rows_replace_its_input(stages, fault, red):
    x, norm, matrix = stages.floats(TOKENS, WIDTH), stages.new_norm(WIDTH), stages.new_matrix(2051, WIDTH, bias=False)
    out = stages.floats(TOKENS, matrix["rows"])
    traced, rounded = stages.stage(stages.norm(x, norm))
    stages.write(x, traced["exact"])
    stages.write(out, stages.project(matrix, rounded), fault)
    plan = {"tokens": TOKENS, "x": x, "norm": norm, "normed": x, "matrices": [matrix], "heads": {"ops": [{"out": out}]}}
    assert stages.red(plan, {"input": traced}) == red
