import gguf
import numpy as np
import pytest

from ggml_flashrt.models import nvfp4
from ggml_flashrt.models.encoder import encode_blocks, matrix_scale


def round_trip(values):
    scale = matrix_scale(np.abs(values).max())
    blocks = encode_blocks(values.astype(np.float32), scale)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4).reshape(values.shape) * scale


def errors_by_scale_byte(groups):
    """Each group's squared error under each of the 127 block scales, by brute force in double precision."""
    scale = float(matrix_scale(np.abs(groups).max()))
    levels = scale * np.outer(nvfp4.SCALES, [0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return ((np.abs(groups)[:, :, None, None] - levels) ** 2).min(axis=3).sum(axis=1)


def test_every_scale_byte_encodes_to_itself():
    assert nvfp4.SCALES[[1, 0x38, 0x7E]].tolist() == [2**-9, 1, 448]
    assert nvfp4.nearest_scale(nvfp4.SCALES).tolist() == list(range(0x7F))


def test_values_that_the_format_holds_come_back_exactly(rng):
    codes = rng.choice(nvfp4.MAGNITUDES, (252, 16)) * rng.choice([-1, 1], (252, 16))
    codes[:, 5] = 6
    values = codes * np.tile(nvfp4.SCALES[1:], 2)[:, None]
    np.testing.assert_array_equal(round_trip(values), values)


def test_search_comes_within_a_percent_of_trying_every_scale(rng):
    groups = rng.standard_normal((512, 16)) * rng.uniform(0.001, 0.02, (512, 1))
    error = ((round_trip(groups) - groups) ** 2).sum()
    table = errors_by_scale_byte(groups)
    absmax_bytes = nvfp4.nearest_scale(np.abs(groups).max(axis=1) / np.abs(groups).max() * 448)
    assert error < 1.01 * table.min(axis=1).sum()
    assert error < 0.8 * table[np.arange(512), absmax_bytes].sum()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_error_is_relative_to_the_matrix(rng, size):
    values = rng.standard_normal((64, 64)) * size
    assert np.linalg.norm(round_trip(values) - values) < 0.09 * np.linalg.norm(values)


@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_a_matrix_of_nothing_stays_zero(value):
    assert not round_trip(np.full((2, 64), value)).any()
