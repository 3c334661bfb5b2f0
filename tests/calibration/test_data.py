"""Choosing samples, and the arithmetic of scales."""

import ctypes

import numpy as np
import pytest

from ggml_flashrt.calibration.samples import read_documents, stratified_samples
from ggml_flashrt.calibration.scales import Calibration, Key, reduce_maxima, samples_to_drop_one, scale_of


@pytest.mark.parametrize(
    ("lengths", "count", "expected"),
    [
        ([4] * 8, 8, "1-1 1-3 3-1 3-3 5-1 5-3 7-1 7-3"),
        ([4] * 9, 4, "1-1 1-3 4-2 7-2"),
        ([4] * 9, 1, "4-2"),
        ([1] * 8, 4, "1-0 3-0 5-0 7-0"),
        ([1, 6], 4, "0-0 1-1 1-3 1-5"),
        ([2, 0], 8, "0-0 0-1"),
    ],
)
def test_samples_are_spread_over_documents_and_within_them(lengths, count, expected):
    documents = ["".join(f"{index}-{piece} " for piece in range(length)) for index, length in enumerate(lengths)]
    assert "".join(stratified_samples(documents, count, 1)).strip() == expected


def test_json_lines_as_windows_saves_them(tmp_path):
    path = tmp_path / "data.JSONL"
    path.write_bytes('\ufeff{"text": "a\u2028b"}\r\n\r\n"c"\r\n'.encode())
    assert read_documents(path) == ["a\u2028b", "c"]


@pytest.mark.parametrize("percentile", [50, 90, 97, 99.9])
def test_the_fewest_samples_that_drop_an_outlier(percentile):
    needed = samples_to_drop_one(percentile)
    assert reduce_maxima([1] * (needed - 1) + [1e6], percentile) == pytest.approx(1)
    assert reduce_maxima([1] * (needed - 2) + [1e6], percentile) > 2


def test_scales_and_alphas_have_the_bits_of_c(tmp_path, compile_library):
    (tmp_path / "fp8.c").write_text(
        "float scale(float amax) { return amax / 448.0f > 1e-12f ? amax / 448.0f : 1e-12f; }\n"
        "float alpha(float input, float weight) { return scale(input) * scale(weight); }\n"
    )
    library = ctypes.CDLL(compile_library(tmp_path / "fp8.c", tmp_path / "fp8.so"))
    alpha = ctypes.CFUNCTYPE(*[ctypes.c_float] * 3)(("alpha", library))
    for first, second in [(0, 448), *np.exp(np.random.default_rng(0).uniform(-25, 12, (200, 2)))]:
        calibration = Calibration(Key("", 1, "", 1, None), {"w": scale_of(first)}, {"w": scale_of(second)})
        assert calibration.alphas == {"w": alpha(first, second)}
