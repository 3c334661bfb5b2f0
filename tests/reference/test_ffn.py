import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

TOKENS, WIDTH, HIDDEN, EXPERTS, SLOTS = 20, 128, 192, 12, 4
DESCENDING = 1
SWIGLU = {"kind": "swiglu"}
ROUTER_STAGES = ["norm", "logits", "ids", "weights"]
EXPERT_STAGES = ["rounding", "moe-glu", "moe-glu-rounding", "moe-part"]
SHARED_STAGES = ["moe-shglu", "moe-shglu-rounding", "moe-shpart"]


def new_matrices(stages, experts=1):
    gate, up = (stages.new_matrix(HIDDEN, WIDTH, experts) for _ in range(2))
    return [gate, up, stages.new_matrix(WIDTH, HIDDEN, experts, bias=False)]


def expert(stages, matrices, x, ids, faults):
    """The traced hidden rows, and their down projection. `faults` has one for each step."""
    gate, up = (stages.project(matrix, x, ids, faults.get("glu")) for matrix in matrices[:2])
    traced, rounded = stages.stage(stages.cpu.each("swiglu_split", gate, up), faults.get("rounding"))
    return traced, stages.project(matrices[2], rounded, ids, faults.get("down"))


def route(stages, gating, logits, fault):
    cpu = stages.cpu
    probabilities = cpu.each("sigmoid" if gating.get("score") == "sigmoid" else "soft_max", logits)
    biased = "bias" in gating and fault != "no-bias"
    keys = cpu.each("add", probabilities, gating["bias"]) if biased else probabilities
    order = cpu("argsort", keys.shape, keys, DESCENDING, dtype=np.int32)
    if fault == "runner-up":
        order[-1, SLOTS - 1] = order[-1, SLOTS]
    if fault == "twice":
        order[-1, 1] = order[-1, 0]
    ids = order[:, :SLOTS].copy()
    weights = cpu("get_rows", ids.shape, probabilities[..., None], ids)
    if gating.get("normalize") and fault != "no-sum":
        weights = cpu.each("div", weights, cpu("sum_rows", (TOKENS, 1), weights).clip(gating["least_sum"]))
    return ids, cpu.each("scale", weights, gating.get("factor", 1.0))


def moe(stages, gating, router="f32", shared=True, fault=None, routed_faults=(), shared_faults=(), tie=None):
    """With `tie`, experts come in pairs whose logits differ by that, and the lesser of each goes first."""
    x, merge = stages.floats(TOKENS, WIDTH), stages.new_merge(TOKENS, WIDTH)
    gating = gating | {"experts": EXPERTS, "slots": SLOTS}
    plan = {"tokens": TOKENS, "x": x, "gating": gating, "routed": new_matrices(stages, EXPERTS), "merge": merge}
    plan["activation"] = SWIGLU
    matrix = stages.floats(EXPERTS, WIDTH) / 8
    if tie is not None:
        matrix[1::2] = matrix[::2]
    if router:
        data = stages.bf16(matrix) if router == "bf16" else matrix
        matrix = stages.widen(data) if router == "bf16" else matrix
        plan |= {"norm": stages.new_norm(WIDTH), "router": {"weights": {"data": data, "format": Type[router.upper()]}}}
    normed = stages.norm(x, plan["norm"]) if router else x
    traced, rounded = stages.stage(normed)
    logits = stages.cpu("mul_mat", (TOKENS, EXPERTS), matrix, rounded if fault == "rounded-logits" else normed)
    ids, weights = route(stages, gating, logits, fault)
    if tie is not None:
        np.add.at(logits, (np.arange(TOKENS), ids[:, 1]), np.float32(tie))
    trace = {"input": traced, "logits": logits, "ids": ids, "weights": weights}
    trace["routed_hidden"], parts = expert(stages, plan["routed"], rounded, ids, dict(routed_faults))
    weighted = stages.cpu.each("mul", parts, (weights[:, ::-1] if fault == "slot" else weights)[..., None])
    total = stages.cpu("sum_rows", x.shape, weighted.swapaxes(1, 2))
    if shared:
        plan["dense"] = new_matrices(stages)
        trace["dense_hidden"], trace["shared_part"] = expert(stages, plan["dense"], rounded, None, dict(shared_faults))
        total = stages.cpu.each("add", total, trace["shared_part"])
    stages.merge(merge, total, fault)
    stages.write(x, np.nan)
    if not router:
        plan |= {"given": {"ids": ids, "stride": SLOTS, "slots": SLOTS, "experts": EXPERTS}, "given_weights": weights}
        stages.write(ids, 0)
        stages.write(weights, np.nan)
    return plan, trace | {"routed_parts": parts}


def full_gating(stages):
    return {"score": "sigmoid", "bias": stages.floats(EXPERTS) / 4, "normalize": True, "least_sum": 3.0, "factor": 2.5}


@pytest.mark.parametrize("router", ["f32", "bf16", None])
@pytest.mark.parametrize("full", [False, True])
def test_experts_agree_with_the_cpu(stages, router, full):
    report = stages.judge(*moe(stages, full_gating(stages) if full else {}, router, shared=full))
    optional = ROUTER_STAGES if router else []
    assert list(report) == [*optional, *EXPERT_STAGES, *(SHARED_STAGES if full else []), "moe-sum"]
    assert [name for name, stage in report.items() if stage["optional"]] == optional
    assert all(stage["checked"] and not stage["bad"] and stage["worst"] < 1e-5 for stage in report.values())


@pytest.mark.parametrize(
    ("faults", "red"),
    [
        ({"fault": "rounded-logits"}, "logits"),
        ({"fault": "runner-up"}, "ids"),
        ({"fault": "twice"}, "ids"),
        ({"fault": "no-bias"}, "ids"),
        ({"fault": "no-sum"}, "weights"),
        ({"routed_faults": {"glu": "expert"}}, "moe-glu"),
        ({"routed_faults": {"glu": "scale"}}, "moe-glu"),
        ({"routed_faults": {"rounding": "truncate"}}, "moe-glu-rounding"),
        ({"routed_faults": {"down": "expert"}}, "moe-part"),
        ({"routed_faults": {"down": "scale"}}, "moe-part"),
        ({"shared_faults": {"glu": "scale"}}, "moe-shglu"),
        ({"shared_faults": {"rounding": "truncate"}}, "moe-shglu-rounding"),
        ({"shared_faults": {"down": "scale"}}, "moe-shpart"),
        ({"fault": "slot"}, "moe-sum"),
        ({"fault": "residual"}, "moe-sum"),
        ({"fault": "nan"}, "moe-sum"),
    ],
    ids=str,
)
def test_a_fault_is_red_in_its_own_stage(stages, faults, red):
    assert stages.red(*moe(stages, full_gating(stages), **faults)) == {red}


@pytest.mark.parametrize(("gap", "red"), [(0, set()), (2e-7, set()), (1e-5, {"ids"})])
def test_only_what_f32_cannot_tell_apart_is_a_tie(stages, gap, red):
    assert stages.red(*moe(stages, {}, tie=gap)) == red


@pytest.mark.parametrize("expert_id", [-1, 2**30])
def test_an_expert_that_does_not_exist_is_red_and_never_read(stages, expert_id):
    plan, trace = moe(stages, {})
    trace["ids"][0, 0] = expert_id
    assert stages.red(plan, trace) == {"ids", "moe-sum"}


def test_a_nan_that_the_reference_inherits_is_red_too(stages):
    plan, trace = moe(stages, {})
    trace["routed_parts"][-1, 0, -1] = np.nan
    assert stages.red(plan, trace) == {"moe-part", "moe-sum"}


@pytest.mark.parametrize(
    ("faults", "red"),
    [
        ({}, set()),
        ({"glu": "scale"}, {"glu"}),
        ({"rounding": "truncate"}, {"glu-rounding"}),
        ({"down": "scale"}, {"down"}),
    ],
)
@pytest.mark.parametrize("tokens", [TOKENS, 200])
def test_dense(stages, tokens, faults, red):
    merge, norm, matrices = stages.new_merge(tokens, WIDTH), stages.new_norm(WIDTH), new_matrices(stages)
    x = merge["residual"]
    traced, rounded = stages.stage(stages.norm(x, norm))
    hidden, down = expert(stages, matrices, rounded, None, faults)
    stages.merge(merge, down)
    plan = {"tokens": tokens, "x": x, "norm": norm, "dense": matrices, "activation": SWIGLU, "merge": merge}
    assert stages.red(plan, {"input": traced, "dense_hidden": hidden}) == red
