"""Routing, and feed-forward blocks."""

import numpy as np

from kit.interpreter.steps import (
    clear,
    given_ids,
    memory,
    merge,
    normalize,
    operand_values,
    project,
    project_experts,
    sigmoid,
)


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
