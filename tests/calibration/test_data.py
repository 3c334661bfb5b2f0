"""Choosing samples, and reducing their maxima."""

import pytest

from ggml_flashrt.calibration.samples import read_documents, stratified_samples
from ggml_flashrt.calibration.scales import percentile_to_drop_one, reduce_maxima, samples_to_drop_one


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


@pytest.mark.parametrize("samples", [2, 3, 8, 64, 256])
def test_the_highest_percentile_that_drops_an_outlier(samples):
    maxima, percentile = [1] * (samples - 1) + [1e6], percentile_to_drop_one(samples)
    assert reduce_maxima(maxima, percentile) == pytest.approx(1)
    assert reduce_maxima(maxima, percentile + 1) > 2


def test_held_out_pieces_avoid_the_samples():
    documents = ["0-0 0-1 0-2 ", "1-0 0-1 "]
    assert stratified_samples(documents, 8, 1, excluded=["0-1 ", "1-0 "]) == ["0-0 ", "0-2 "]


def test_more_samples_than_the_documents_have_cost_no_more():
    assert stratified_samples(["0-0 0-1 ", "1-0 "], 10**30, 1) == ["0-0 ", "0-1 ", "1-0 "]
    assert len(stratified_samples(["0-0 "] * 100_000, 99_999, 1)) == 99_999
