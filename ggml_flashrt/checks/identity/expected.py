"""The windows that a model's tensor names suggest, as a second opinion on the matchers.

It holds only for models like the `PRESETS`. A verdict on a user's model rests on `promise.py`.
"""

from collections.abc import Collection
from itertools import takewhile

from ggml_flashrt.models.inspect import Model

# A window with any stage that runs only as part of it, and the matrices that must be NVFP4 in one block for them.
NEEDS = (
    (("qkv", "qkrope"), ("attn_q", "attn_k", "attn_v")),
    (("oproj",), ("attn_output",)),
    (("moeffn", "router"), ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")),
    (("denseffn",), ("ffn_gate", "ffn_up", "ffn_down")),
    (("lmhead",), ("output",)),
)


def expected_prefill_windows(model: Model, switched_off: Collection[str] = ()) -> list[str]:
    """Whether x_moeffn is due follows from stock's tiling, so it is not expected."""
    normed = any(tensor.name.endswith("attn_q_norm.weight") and tensor.shape[0] <= 256 for tensor in model.tensors)
    return ["x_qkrope"] if normed and "x_qkrope" not in switched_off else []


def expected_windows(model: Model, switched_off: Collection[str] = ()) -> list[str]:
    blocks: dict[str, set[str]] = {}
    for tensor in model.tensors:
        if tensor.type == "NVFP4":
            block, _, matrix = tensor.name.removesuffix(".weight").rpartition(".")
            blocks.setdefault(block, set()).add(matrix)
    return [
        window
        for windows, matrices in NEEDS
        if any(held.issuperset(matrices) for held in blocks.values())
        for window in takewhile(lambda name: name not in switched_off, windows)
    ]
