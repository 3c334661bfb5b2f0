"""Two-level NVFP4: one float32 scale for a matrix, and a least-error UE4M3 scale for each 16 values."""

import numpy as np

from ggml_flashrt.models import nvfp4

_LARGEST_CODE = nvfp4.MAGNITUDES[-1]
# Scale bytes to try, around the one that maps a group's largest value to 6. Five bytes up, it maps to about 4.
_SEARCH_OFFSETS = np.arange(-2, 7)[:, None]
_EXPONENT_BITS = np.uint32(0x7F80_0000)


def matrix_scale(amax: float) -> np.float32:
    """The scale with which the largest block scale and code give `amax`."""
    scale = np.float32(amax) / (_LARGEST_CODE * nvfp4.SCALES[-1])
    return scale if scale >= np.finfo(np.float32).tiny else np.float32(1)  # GPUs flush smaller ones to zero


def encode_blocks(values: np.ndarray, scale: np.float32) -> np.ndarray:
    """The NVFP4 blocks that, multiplied by `scale`, come closest to the float32 `values`."""
    groups = values.reshape(-1, nvfp4.GROUP) / scale
    # One group a column: numpy reduces across long rows many times faster than along short ones.
    scale_bytes = _least_error_scales(np.abs(groups.T, order="C"))
    return nvfp4.pack(scale_bytes, nvfp4.nearest_code(groups / nvfp4.SCALES[scale_bytes, None]))


def candidate_scales(magnitudes: np.ndarray) -> np.ndarray:
    """The scale bytes to try, one try a row, for groups that are the columns of `magnitudes`."""
    absmax_bytes = nvfp4.nearest_scale(magnitudes.max(axis=0) / _LARGEST_CODE)
    return (absmax_bytes + _SEARCH_OFFSETS).clip(1, len(nvfp4.SCALES) - 1)


def nearest_values(exact: np.ndarray) -> np.ndarray:
    """The E2M1 values nearest to the float32 `exact`."""
    rounded = exact.clip(-_LARGEST_CODE, _LARGEST_CODE)
    # E2M1 has one mantissa bit. Adding 3 * 2^21 times a value's binade, at least 1, makes float32 drop the others.
    shift = (rounded.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
    np.maximum(shift, 1, out=shift)
    shift *= 3 * 2**21
    rounded += shift
    rounded -= shift
    return rounded


def _least_error_scales(magnitudes: np.ndarray) -> np.ndarray:
    candidates = candidate_scales(magnitudes)
    errors = [_squared_errors(magnitudes, scales) for scales in nvfp4.SCALES[candidates]]
    return candidates[np.argmin(errors, axis=0), np.arange(candidates.shape[1])].astype(np.uint8)


def _squared_errors(magnitudes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    exact = magnitudes / scales
    errors = nearest_values(exact)
    errors -= exact
    return np.einsum("ij,ij->j", errors, errors) * scales * scales
