"""Models with awkward sizes and values, in each weight format."""

from typing import Any

from ggml_flashrt.models.layout import Rule
from ggml_flashrt.models.presets import Preset
from ggml_flashrt.models.tensors import BLOCK_SIZES, FLOAT_TYPES, TYPE_IDS
from kit.cases import LARGE_VALUES, Case, tiny
from kit.matchings import LARGEST_BATCHED, prefix
from kit.sketch import FORMATS

NAMES = [name for kind in FORMATS for name, number in TYPE_IDS.items() if number == kind]
ONE_TOKEN_ONLY = ("F16", "F32")
MOST_DENSE_BF16_TOKENS = 16
BATCHES = (2, 3, 9, 127, 128, 129)


def whole_blocks(kind: str, width: int) -> int:
    return width + -width % BLOCK_SIZES[kind][0]


def takes_dense(kind: str, tokens: int) -> bool:
    return tokens == 1 or kind not in FLOAT_TYPES or (kind == "BF16" and tokens <= MOST_DENSE_BF16_TOKENS)


def takes_routed(kind: str, tokens: int) -> bool:
    return kind not in (FLOAT_TYPES if tokens == 1 else ONE_TOKEN_ONLY)


def windows_due(case: Case, tokens: int, on_hopper: bool = True) -> list[str]:
    kind = case.preset.mix[-1].type
    names = ["qkv", "oproj", "denseffn", "lmhead"] * takes_dense(kind, tokens) + ["moeffn"] * takes_routed(kind, tokens)
    forms = [prefix(tokens) + name for name in names if on_hopper or tokens <= LARGEST_BATCHED]
    return [name for name in forms if name not in case.excused]


def _flint(kind: str, **changes: Any) -> Preset:
    mix = (Rule("^token_embd", "BF16"), Rule("", kind))
    return tiny("flint", layers=3, dense_layers=1, experts=8, mix=mix, **changes)


def _widths(kind: str) -> dict[str, int]:
    widths = {"width": 576, "ffn_width": 2880, "expert_width": 192, "shared_width": 192}
    return {name: whole_blocks(kind, width) for name, width in widths.items()}


SIZES = {
    f"{kind}-sizes": Case(_flint(kind, vocab=2051, tied_router_rows=4, **_widths(kind)), excused=("p_lmhead",))
    for kind in NAMES
}
# Activations above 65,504, with all tokens on the same experts.
VALUES = {
    f"{kind}-values": Case(
        _flint(kind, expert_width=256, expert_gain=256.0, scales=False, tied_router_rows=8), worst=LARGE_VALUES
    )
    for kind in NAMES
}
