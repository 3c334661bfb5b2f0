"""The name, type and shape of a GGUF tensor."""

import re
from dataclasses import dataclass
from math import prod

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

# Values and bytes in a block, by type name. The host has two types that the gguf package lacks.
BLOCK_SIZES = {kind.name: sizes for kind, sizes in GGML_QUANT_SIZES.items()} | {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}
TYPE_IDS = {kind.name: kind.value for kind in GGMLQuantizationType} | {"Q2_0": 42, "F8_E4M3": 43}

FLOAT_TYPES = ("F32", "F16", "BF16")

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str  # ggml's name, such as "NVFP4"
    shape: tuple[int, ...]  # ggml's order: row length, rows, experts

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = BLOCK_SIZES[self.type]
        return prod(self.shape) // block_values * block_bytes

    @property
    def row_bytes(self) -> int:
        return Tensor(self.name, self.type, self.shape[:1]).nbytes

    @property
    def layer(self) -> int | None:
        match = re.match(r"blk\.(\d+)\.", self.name)
        return int(match[1]) if match else None

    @property
    def matrices(self) -> int:
        """The number of experts, or 1."""
        return prod(self.shape[2:])

    @property
    def has_whole_blocks(self) -> bool:
        return self.shape[0] % BLOCK_SIZES[self.type][0] == 0

    def scale_tensor(self) -> "Tensor":
        """The factors, one for each matrix, that the host applies after a product with this weight."""
        return Tensor(self.name.removesuffix(".weight") + ".scale", "F32", (self.matrices,))
