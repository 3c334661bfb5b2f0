"""Choosing the products that would spoil the logits in FP8.

The choice rests on the logits. A run for each product would take too long, so most are ranked by a run for their block
and one for their role.
"""

from collections.abc import Callable, Mapping, Sequence
from math import ceil

import numpy as np

from ggml_flashrt.calibration.emulation import Emulator
from ggml_flashrt.calibration.fidelity import TARGET_COSINE, TARGET_SHARE, cosines
from ggml_flashrt.calibration.forward import Tokens, progress
from ggml_flashrt.calibration.measure import Product
from ggml_flashrt.calibration.samples import spread
from ggml_flashrt.calibration.scales import BLOCK_WEIGHT
from ggml_flashrt.models.inspect import StoredTensor

FP8_WEIGHT_TYPES = ("NVFP4", "F16", "BF16")

RANKING_TEXT = (2, 64)  # most samples, and most tokens of each
WORST_BLOCKS = 1 / 8  # the share of blocks whose products get a run each
TRIAL_TEXT = (8, 128)  # a few positions make most of the mean, so less text misleads
SAFE_COSINE = (1 + TARGET_COSINE) / 2  # half the target's distance, because other text may fare worse
KEPT_SHARES = (0.03, 0.1, 1 - TARGET_SHARE, 0.3, 0.4, 0.6, 0.8)  # of the work that FP8 could take


def covered_shares(products: Mapping[str, Product]) -> dict[str, float]:
    """The products that FP8 can take, each with its share of the work of all products in the blocks."""
    in_blocks = {name: product for name, product in products.items() if BLOCK_WEIGHT.fullmatch(name)}
    total = sum(product.work for product in in_blocks.values())
    return {
        name: product.work / total
        for name, product in in_blocks.items()
        if product.dense and _window_takes(product.weight)
    }


def _window_takes(weight: StoredTensor) -> bool:
    """A router and a shared expert run in the window of the routed experts."""
    width, rows = weight.shape[:2]
    with_experts = "ffn_gate_inp" in weight.name or "_shexp" in weight.name
    return weight.type in FP8_WEIGHT_TYPES and width % 64 == 0 and rows % 4 == 0 and not with_experts


def choose_kept(emulator: Emulator, shares: Mapping[str, float], samples: Sequence[Tokens]) -> list[str]:
    """The products to keep in 16 bits: more and more of the worst, until the cosine on the samples is good.

    Good is `SAFE_COSINE` while the target's share of the work has room to spare, and `TARGET_COSINE` from there on.
    """
    texts = _excerpts(samples, *TRIAL_TEXT)
    reference = emulator.logits(texts)

    def cosine(in_fp8: Sequence[str]) -> float:
        return float(cosines(reference, emulator.logits(texts, in_fp8)).mean())

    if cosine(list(shares)) >= SAFE_COSINE:
        return []
    errors = _estimated_errors(emulator, list(shares), _excerpts(samples, *RANKING_TEXT))
    ranking = sorted(shares, key=lambda name: -errors[name] / shares[name])
    running = np.cumsum([shares[name] for name in ranking]) / sum(shares.values())
    for share in progress(KEPT_SHARES, "Choosing products"):
        count = max(1, int((running <= share).sum()))
        if cosine(ranking[count:]) >= (SAFE_COSINE if share < 1 - TARGET_SHARE else TARGET_COSINE):
            return [name for name in shares if name in ranking[:count]]
    return list(shares)


def _estimated_errors(emulator: Emulator, names: Sequence[str], texts: Sequence[Tokens]) -> dict[str, float]:
    """The logits' squared error with each product alone in FP8.

    It is measured in the worst blocks, where one product often does nearly all the harm. Elsewhere it is the block's
    error, shared out as the roles' errors are.
    """
    reference = emulator.logits(texts)

    def measure(job: str, members: Sequence[str], group_of: Callable[[str], str]) -> dict[str, float]:
        groups = progress(list(dict.fromkeys(map(group_of, members))), f"Ranking {job}")
        runs = ((group, [name for name in members if group_of(name) == group]) for group in groups)
        return {group: float(np.square(emulator.logits(texts, run) - reference).mean()) for group, run in runs}

    blocks = measure("blocks", names, _block)
    worst = sorted(blocks, key=lambda block: -blocks[block])[: ceil(len(blocks) * WORST_BLOCKS)]
    others = [name for name in names if _block(name) not in worst]
    roles = measure("roles", others, _role)
    total = sum(roles.values()) or 1
    estimated = {name: blocks[_block(name)] * roles[_role(name)] / total for name in others}
    return estimated | measure("products", [name for name in names if name not in estimated], str)


def _block(name: str) -> str:
    return BLOCK_WEIGHT.findall(name)[0][0]


def _role(name: str) -> str:
    return BLOCK_WEIGHT.findall(name)[0][1]


def _excerpts(samples: Sequence[Tokens], count: int, length: int) -> list[Tokens]:
    """The starts of a few samples. Where there are fewer than `count`, each gives more."""
    chosen = spread(samples, min(count, len(samples)))
    return [tokens[: length * count // len(chosen)] for tokens in chosen]
