"""E4M3 by its definition."""

import numpy as np

# The value of each positive code. Code 127 is NaN.
E4M3 = np.array([code / 512 if code < 8 else (1 + code % 8 / 8) * 2.0 ** (code // 8 - 7) for code in range(127)])
TIES = (E4M3[:-1] + E4M3[1:]) / 2


def nearest(values, scale):
    """By search in the table. A tie goes to the even code."""
    scaled = np.float32(values) * (np.float32(1) / np.float32(scale))
    below, above = (np.searchsorted(TIES, np.abs(scaled), side) for side in ("left", "right"))
    return np.copysign(E4M3[np.where(below % 2, above, below)], scaled).astype(np.float32)
