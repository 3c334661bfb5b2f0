"""The products that are measured, and their random operands."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize

from ggml_flashrt.models.encoder import encode_blocks
from ggml_flashrt.models.tensors import BLOCK_SIZES

BLOCK_VALUES, BLOCK_BYTES = BLOCK_SIZES["NVFP4"]
POOL_BLOCKS = 4093  # weights repeat these; a prime, so that this many rows all differ
CHECKED_TOKENS = 8
CHECKED_ROWS = 256


@dataclass(frozen=True)
class Shape:
    part: str
    tokens: int
    rows: int
    width: int
    experts: int = 0  # none for a dense product
    slots: int = 1
    row_per_slot: bool = False  # each of a token's experts has an input of its own
    skewed: bool = False  # the n-th expert is chosen in proportion to 1 / n

    @property
    def name(self) -> str:
        return f"{self.part}{'-skewed' * self.skewed}-{self.tokens}x{self.rows}x{self.width}"

    @property
    def operations(self) -> int:
        return 2 * self.tokens * self.slots * self.rows * self.width


_ROUTINGS = ((1, False), (32, False), (512, False), (512, True), (4096, False), (4096, True))
# Flint's products, and the FFN of a dense 8B model.
SHAPES = (
    *(Shape("qkv", tokens, 5120, 2048) for tokens in (1, 8, 32, 128, 129, 512, 4096)),
    *(Shape("oproj", tokens, 2048, 4096) for tokens in (1, 32, 512, 4096)),
    *(Shape("ffn", tokens, 14336, 4096) for tokens in (1, 32, 512, 4096)),
    *(Shape("head", tokens, 150144, 2048) for tokens in (1, 32)),
    *(Shape("experts-up", tokens, 512, 2048, 256, 6, skewed=skewed) for tokens, skewed in _ROUTINGS),
    *(Shape("experts-down", tokens, 2048, 512, 256, 6, True, skewed) for tokens, skewed in _ROUTINGS),
)


class Operands:
    """The same for each process. A dense product is one expert in one slot."""

    def __init__(self, shape: Shape) -> None:
        random, experts = np.random.default_rng(0), max(shape.experts, 1)
        pool = encode_blocks(random.standard_normal(POOL_BLOCKS * BLOCK_VALUES, np.float32), np.float32(1))
        self.weights = np.resize(pool, (experts, shape.rows, shape.width // BLOCK_VALUES * BLOCK_BYTES))
        inputs = shape.slots if shape.row_per_slot else 1
        self.x = random.standard_normal((shape.tokens, inputs, shape.width), np.float32)
        # The best of noisy scores are a draw without replacement.
        scores = random.gumbel(size=(shape.tokens, experts)) - shape.skewed * np.log(np.arange(1, experts + 1))
        self.ids = np.argsort(-scores)[:, : shape.slots].astype(np.int32)

    @property
    def moved_bytes(self) -> int:
        """The chosen weights, the input and the F32 output, once each."""
        chosen = len(np.unique(self.ids)) * self.weights[0].nbytes
        return chosen + self.x.nbytes + 4 * self.ids.size * self.weights.shape[1]

    def error(self, out: np.ndarray) -> float:
        """Of `out` against doubles on the unrounded input, as a ratio of norms over sampled tokens and rows."""
        out = out.reshape(*self.ids.shape, -1)
        tokens, rows = _spread(len(out), CHECKED_TOKENS), _spread(out.shape[-1], CHECKED_ROWS)
        weights = dequantize(self.weights[self.ids[tokens, :, None], rows], Type.NVFP4).astype(float)
        exact = (weights @ self.x[tokens, :, :, None])[..., 0]
        return float(np.linalg.norm(out[tokens][..., rows] - exact) / np.linalg.norm(exact))


def _spread(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, most, dtype=int))
