"""Which windows must fire at one token, judged from a model's tensors and not by the overlay."""

from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.tensors import HEAD

# Windows, and the matrices that one block must hold in NVFP4 for them.
BLOCK_WINDOWS = (
    (("qkv", "qkrope"), ("attn_q", "attn_k", "attn_v")),
    (("oproj",), ("attn_output",)),
    (("router", "moeffn"), ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")),
    (("denseffn",), ("ffn_gate", "ffn_up", "ffn_down")),
)


def expected_windows(model: Model) -> list[str]:
    nvfp4 = {tensor.name for tensor in model.tensors if tensor.type == "NVFP4"}
    blocks = {name.rsplit(".", 2)[0] for name in nvfp4}
    expected = [
        window
        for windows, matrices in BLOCK_WINDOWS
        if any(all(f"{block}.{matrix}.weight" in nvfp4 for matrix in matrices) for block in blocks)
        for window in windows
    ]
    return [*expected, "lmhead"] if HEAD in nvfp4 else expected
