"""The windows that the tensor names of an NVFP4 preset suggest, as a second opinion on the matchers."""

from itertools import takewhile

# A window with any stage that runs only as part of it, and the matrices that must be NVFP4 in one block for them.
NEEDS = (
    (("qkv", "qkrope"), ("attn_q", "attn_k", "attn_v")),
    (("oproj",), ("attn_output",)),
    (("moeffn", "router"), ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")),
    (("denseffn",), ("ffn_gate", "ffn_up", "ffn_down")),
    (("lmhead",), ("output",)),
)


def expected_windows(model, switched_off=()):
    blocks = {}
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
