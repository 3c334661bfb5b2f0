"""The NVFP4 block: four UE4M3 scales, then 64 E2M1 codes in groups of 16."""

import numpy as np
from gguf.quants import NVFP4

GROUP = 16
BLOCK_GROUPS = 4
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # by code; bit 3 is the sign
SCALES = (2 * NVFP4.ue4m3_to_fp32(np.arange(0x7F, dtype=np.uint8))).astype(np.float32)  # by byte; 0x7F is NaN


def _midpoints(table: np.ndarray) -> np.ndarray:
    return (table[:-1] + table[1:]) / 2


def nearest_scale(values: np.ndarray) -> np.ndarray:
    """The UE4M3 bytes nearest to `values`. gguf's and ggml's encoders turn everything from 248 up into 448."""
    return np.searchsorted(_midpoints(SCALES), values).astype(np.uint8)


def nearest_code(values: np.ndarray) -> np.ndarray:
    """The E2M1 codes nearest to `values`. Seven comparisons are several times faster than a search."""
    magnitudes = np.abs(values)
    codes = (values < 0) * np.uint8(8)
    for midpoint in _midpoints(MAGNITUDES):
        codes += magnitudes > midpoint
    return codes


def pack(scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Blocks, one a row, from a scale byte and 16 codes for each group. Byte j of a group has codes j and j + 8."""
    halves = codes.reshape(-1, 2, GROUP // 2)
    nibbles = halves[:, 0] | halves[:, 1] << 4
    return np.hstack([scales.reshape(-1, BLOCK_GROUPS), nibbles.reshape(-1, BLOCK_GROUPS * GROUP // 2)])
