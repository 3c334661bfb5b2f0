import gguf
import numpy as np
import pytest

from ggml_flashrt.models import importance, nvfp4
from ggml_flashrt.models.encoder import encode_blocks, matrix_scale, nearest_values
from ggml_flashrt.models.feedback import encode_rows, plan_spans
from ggml_flashrt.models.importance import span_width, weigh


def decoded(blocks, scale, shape):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4).reshape(shape) * scale


def rounded(rows, inputs, sums=False, cross=False):
    inputs = inputs.astype(np.float32)
    counts, squares = np.float32([len(inputs)]), np.square(inputs).sum(axis=0)[None]
    seen = weigh(counts, squares, inputs.sum(axis=0)[None] if sums else None, inputs.T @ inputs if cross else None)
    scale = matrix_scale(2 * np.abs(rows).max())
    blocks = encode_rows(rows, scale, plan_spans(seen.correlations(), seen.sizes[0]), seen.sizes[0])
    return decoded(blocks, scale, rows.shape)


def plain(rows):
    scale = matrix_scale(np.abs(rows).max())
    return decoded(encode_blocks(rows, scale), scale, rows.shape)


@pytest.fixture
def rows(rng):
    return rng.standard_normal((96, 192), np.float32)


def test_rounding_by_addition_finds_the_nearest_value(rng):
    exact = np.concatenate([rng.uniform(-8, 8, 5000), [0, 1e-30, -1e30]]).astype(np.float32)
    codes = nvfp4.nearest_code(exact)
    np.testing.assert_array_equal(nearest_values(exact), nvfp4.MAGNITUDES[codes & 7] * np.where(codes & 8, -1, 1))


def test_each_kind_of_sum_lowers_the_error_on_unseen_inputs(rows, rng):
    sources = rng.standard_normal((6000, 24)) @ rng.standard_normal((24, 192)) / 5
    inputs = (sources + 0.3 * rng.standard_normal((6000, 192)) + rng.standard_normal(192)) * rng.lognormal(0, 1, 192)
    seen, unseen = inputs[:5000], inputs[5000:]
    results = [plain(rows), rounded(rows, seen), rounded(rows, seen, sums=True), rounded(rows, seen, cross=True)]
    errors = np.array([np.square(unseen @ (result - rows).T).mean() for result in results])
    assert np.all(errors[1:] / errors[:-1] < [0.7, 0.8, 0.4])


@pytest.mark.parametrize("tokens", [1, 20, 5000])
def test_inputs_with_nothing_to_teach_do_little_harm(rows, rng, tokens):
    inputs = rng.standard_normal((tokens, 192))
    inputs[:, 7] = 0
    error = np.square(rounded(rows, inputs, cross=True) - rows).mean()
    assert error < 1.1 * np.square(plain(rows) - rows).mean()


def test_spans_keep_their_columns_apart(rows, rng, monkeypatch):
    monkeypatch.setattr(importance, "MAX_SPAN", 128)
    inputs = rng.standard_normal((500, 192)) + rng.standard_normal(192)
    changed = rows.copy()
    changed[:, 128:] *= -1
    first, second = rounded(rows, inputs, sums=True), rounded(changed, inputs, sums=True)
    np.testing.assert_array_equal(first[:, :128], second[:, :128])
    np.testing.assert_array_equal(first[:, 128:], -second[:, 128:])
    assert (first - rows).std() < 0.1


@pytest.mark.parametrize(("columns", "width"), [(64, 64), (2048, 2048), (2112, 1088), (17408, 1984)])
def test_span_width(columns, width):
    assert span_width(columns) == width
