"""Choosing the products that would spoil a model's outputs in FP8.

The errors of products add up, and vary little from a block to the next but at the two ends. So about twenty runs rank
them all, whatever the depth: one for each band of blocks, and one for each role.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median

import numpy as np

from ggml_flashrt.calibration.fidelity import TARGET_COSINE, TARGET_SHARE
from ggml_flashrt.calibration.forward import progress
from ggml_flashrt.models.inspect import StoredTensor

FP8_WEIGHT_TYPES = ("NVFP4", "F16", "BF16")

SAFE_COSINE = (1 + TARGET_COSINE) / 2  # half the target's distance, because other data may fare worse
LONGEST_BAND = 1 / 5  # of the blocks
OUTLIER = 2  # times the usual error of a block
AIM = 0.95  # of the allowed distance, so that a trial seldom misses by a hair

Measure = Callable[[Sequence[str]], float]  # of a run with these weights' products in FP8


@dataclass(frozen=True)
class Unit:
    """Products that are in FP8 together or not at all."""

    block: int
    role: str
    names: tuple[str, ...]
    share: float  # of the blocks' work


def window_takes(weight: StoredTensor) -> bool:
    width, rows = weight.shape[:2]
    return weight.type in FP8_WEIGHT_TYPES and width % 64 == 0 and rows % 4 == 0


def fp8_share(units: Sequence[Unit], kept: Collection[str]) -> float:
    return sum(unit.share for unit in units if unit.names[0] not in kept)


def choose_kept(units: Sequence[Unit], error: Measure, cosine: Measure, least: float, keep: float | None) -> list[str]:
    """The products to keep in 16 bits: the worst for their work, until the `cosine` is good, or `keep` of that work.

    Good is `SAFE_COSINE` while the target's share of the work has room to spare, and `least` from there on.
    `error` is the outputs' squared error, from a shorter run.
    """
    if not units or keep == 0:
        return []
    distance = 1 - cosine(_names(units)) if keep is None else 1
    if distance <= 1 - SAFE_COSINE:
        return []
    errors = _estimated_errors(units, error)
    ranking = sorted(units, key=lambda unit: -errors[unit] / unit.share)
    # Each of these has an entry for every number of kept units.
    work = np.cumsum([0, *(unit.share for unit in ranking)]) / sum(unit.share for unit in units)
    left = np.cumsum([0, *(errors[unit] for unit in reversed(ranking))])[::-1]
    allowed = 1 - np.where(np.append(work[1:], 1) <= 1 - TARGET_SHARE, SAFE_COSINE, least)

    count = 0 if keep is None else int((work[1:] <= keep + 1e-9).sum())
    while keep is None and distance > allowed[count]:
        enough = distance * left <= AIM * allowed * left[count]
        count += 1 + int(enough[count + 1 :].argmax())
        distance = 1 - cosine(_names(ranking[count:])) if ranking[count:] else 0
    return _names([unit for unit in units if unit in ranking[:count]])


def _estimated_errors(units: Sequence[Unit], error: Measure) -> dict[Unit, float]:
    """Each block's error, shared out as the roles' errors are. Blocks that stand out have role runs of their own."""
    blocks = _block_errors(units, error)
    worst = {block for block, found in blocks.items() if found > OUTLIER * median(blocks.values())}
    estimated: dict[Unit, float] = {}
    for members in ([unit for unit in units if (unit.block in worst) == side] for side in (True, False)):
        roles = {
            role: error(_names([unit for unit in members if unit.role == role]))
            for role in progress(list(dict.fromkeys(unit.role for unit in members)), "Ranking roles")
        }
        estimated |= {unit: blocks[unit.block] * roles[unit.role] / (sum(roles.values()) or 1) for unit in members}
    return estimated


def _block_errors(units: Sequence[Unit], error: Measure) -> dict[int, float]:
    """A band's error is shared evenly. One that stands out is halved, until the block that does the harm is alone."""

    def each_of(band: Collection[int]) -> float:
        return error(_names([unit for unit in units if unit.block in band])) / len(band)

    pending = [(band, each_of(band)) for band in progress(_bands(sorted({it.block for it in units})), "Ranking blocks")]
    usual = median(found for band, found in pending for _ in band)
    errors: dict[int, float] = {}
    while pending:
        band, found = pending.pop()
        if len(band) > 1 and found > OUTLIER * usual:
            pending += [(half, each_of(half)) for half in (band[: len(band) // 2], band[len(band) // 2 :])]
        else:
            errors |= dict.fromkeys(band, found)
    return errors


def _bands(blocks: list[int]) -> list[list[int]]:
    """The first block alone, and from the last one back, bands of 1, 1, 2, 4 and so on."""
    bands, end = [blocks[:1]], len(blocks)
    while end > 1:
        size = min(max(len(blocks) - end, 1), ceil(len(blocks) * LONGEST_BAND), end - 1)
        bands.append(blocks[end - size : end])
        end -= size
    return bands


def _names(units: Sequence[Unit]) -> list[str]:
    return [name for unit in units for name in unit.names]
