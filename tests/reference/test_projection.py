import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

from ggml_flashrt.checks.reference_lines import LINE
from ggml_flashrt.models.layers import Weight
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.random_weights import RandomWeights

WIDTH, ROWS, EXPERTS, SLOTS = 320, 203, 5, 3


def dense(stages, fault=None, tokens=24, **matrix_options):
    x, matrix = stages.floats(tokens, WIDTH), stages.new_matrix(ROWS, WIDTH, **matrix_options)
    merge = stages.new_merge(tokens, ROWS)
    traced, rounded = stages.stage(x, fault)
    stages.merge(merge, stages.project(matrix, x if fault == "unrounded" else rounded, fault=fault), fault)
    stages.write(x, np.nan)  # a window's output may take its input's place
    return {"tokens": tokens, "x": x, "matrix": matrix, "merge": merge}, {"input": {"staged": traced["staged"]}}


def routed(stages, row_per_slot, fault=None, tokens=24):
    x = stages.floats(tokens, SLOTS if row_per_slot else 1, WIDTH)
    matrix = stages.new_matrix(ROWS, WIDTH, EXPERTS)
    order = np.argsort(stages.floats(tokens, EXPERTS)).astype(np.int32)
    merge = {"out": stages.floats(tokens, SLOTS, ROWS)}
    traced, rounded = stages.stage(x)
    stages.merge(merge, stages.project(matrix, rounded, order[:, :SLOTS], fault))
    stages.write(order, 0)
    given = {"ids": order, "stride": EXPERTS, "slots": SLOTS, "experts": EXPERTS}
    plan = {"tokens": tokens, "x": x, "row_per_slot": row_per_slot, "matrix": matrix, "given": given, "merge": merge}
    return plan, {"input": {"staged": traced["staged"]}}


@pytest.mark.parametrize("tokens", [4, 24, 128, 300])
@pytest.mark.parametrize("extras", [False, True])
def test_agrees_with_the_cpu(stages, tokens, extras):
    report = stages.judge(*dense(stages, tokens=tokens, bias=extras, scale=extras))
    assert list(report) == ["rounding", "product"]
    assert report["rounding"]["checked"] == min(tokens, 8) * WIDTH
    assert report["rounding"]["flips"] == report["rounding"]["bad"] == report["product"]["bad"] == 0
    assert 0 < report["product"]["worst"] < 1e-6


@pytest.mark.parametrize("fault", ["scale", "nan", "first", "residual", "unrounded"])
def test_a_wrong_product_is_red(stages, fault):
    assert stages.red(*dense(stages, fault, tokens=300)) == {"product"}


def test_a_wrong_rounding_is_red_in_its_own_stage_alone(stages):
    report = stages.judge(*dense(stages, "truncate"))
    assert report["rounding"]["flips"] == report["rounding"]["bad"] > WIDTH
    assert report["product"]["bad"] == 0


def worst_with(stages, kind, data, weights):
    x = stages.floats(8, weights.shape[1])
    matrix = {"data": data, "scale": None, "bias": None, "width": x.shape[1], "rows": len(weights), "format": kind}
    merge = {"out": stages.floats(len(x), len(weights))}
    traced, rounded = stages.stage(x)
    stages.merge(merge, rounded @ weights.T)
    plan = {"tokens": len(x), "x": x, "matrix": matrix, "merge": merge}
    return stages.judge(plan, {"input": {"staged": traced["staged"]}})["product"]["worst"]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_rounded_weights_stay_near_the_stored_ones(stages, kind):
    weight = Weight("matrix", kind, (512, ROWS), "matrix", 0.05)
    data = np.concatenate([*RandomWeights(PRESETS["llama-tiny"]).chunks(weight)]).reshape(ROWS, -1)
    assert 2**-11 < worst_with(stages, Type[kind], data, dequantize(data, Type[kind])) < 2**-7


def test_the_step_is_rounded_before_the_weight(stages):
    data = quantize(stages.floats(ROWS, WIDTH), Type.Q8_0)
    blocks = data.reshape(-1, 34)
    steps = stages.widen(stages.bf16(blocks[:, :2].copy().view(np.float16).astype(np.float32)))
    weights = stages.widen(stages.bf16(steps * blocks[:, 2:].view(np.int8))).reshape(ROWS, WIDTH)
    assert worst_with(stages, Type.Q8_0, data, weights) < 1e-6


def test_a_tie_must_round_to_even(stages):
    plan, trace = dense(stages)
    staged = trace["input"]["staged"]
    plan["x"][0, 0], staged[0, 0] = 1 + 2**-8, 0x3F81
    assert stages.judge(plan, trace)["rounding"]["flips"] == 1


@pytest.mark.parametrize("row_per_slot", [False, True])
@pytest.mark.parametrize(("fault", "red"), [(None, set()), ("expert", {"product"}), ("scale", {"product"})])
def test_chosen_experts(stages, row_per_slot, fault, red):
    assert stages.red(*routed(stages, row_per_slot, fault)) == red


@pytest.mark.parametrize("fault", [None, "nan"])
def test_the_harness_can_read_what_the_reference_writes(stages, fault):
    for name, stage in stages.judge(*dense(stages, fault)).items():
        assert float(LINE.fullmatch(f"frt-href b_oproj call 1 {name} {stage['text']}")[6]) == stage["bad"]
