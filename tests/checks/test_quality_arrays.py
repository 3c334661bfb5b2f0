"""The quality judge's arithmetic, and its verdicts on saved arrays."""

import json
from math import log, sqrt

import numpy as np
import pytest

from ggml_flashrt.checks.quality import distance
from ggml_flashrt.checks.quality.arrays import judge_arrays
from ggml_flashrt.checks.quality.verdict import paired_p_value
from ggml_flashrt.errors import UserError

SHAPE = (64, 10, 7)


@pytest.fixture
def noisy(tmp_path):
    """A function that saves one array with fresh noise of a given size."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=SHAPE)

    def save(noise):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, truth + noise * rng.normal(size=SHAPE))
        return path

    return save


def test_distances_worked_out_by_hand(monkeypatch):
    monkeypatch.setattr(distance, "CHUNK_VALUES", 1)
    reference, values = np.array([[1, 1, 0], [0, 1, 0]]), np.array([[1, 0, 0], [1, -2, 0]])
    found, losses = distance.measure(reference, values, distance.squared_error)
    assert losses == pytest.approx([1 / 3, 10 / 3])
    assert (found.largest_difference, found.mean_cosine, found.least_cosine) == pytest.approx((3, 1 / 3, -sqrt(0.5)))
    even, skewed = np.log([[0.5, 0.5]]), np.log([[0.25, 0.75]]) + 1000
    assert distance.kl_divergence(even, skewed) == pytest.approx([log(4 / 3) / 2])
    assert distance.log_perplexity(skewed, np.array([0])) == pytest.approx(log(4))


def test_the_paired_test_is_exact_and_one_sided():
    assert paired_p_value(np.array([3.0, 2.0, -1.0])) == 2 / 8
    assert paired_p_value(np.ones(100)) == 2**-16
    assert paired_p_value(-np.ones(100)) == paired_p_value(np.zeros(100)) == 1


@pytest.mark.parametrize(
    ("noise", "second", "passed", "verdict"),
    [
        (0.1, False, True, "not shown"),
        (0.05, False, True, "not shown"),
        (0.12, False, False, "beyond"),
        (0.12, True, True, "within"),
        (0.2, True, False, "beyond"),
        (np.nan, True, False, "not finite"),
    ],
)
def test_verdicts(noisy, noise, second, passed, verdict):
    judgement = judge_arrays(noisy(0), noisy(0.1), noisy(noise), noisy(0.1) if second else None)
    assert judgement.passed == passed and verdict in judgement.verdict


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        (np.zeros((64, 7)), "the same samples"),
        (np.zeros((3, 7)), "8 samples or more"),
        (np.full(SHAPE, np.inf), "not finite"),
        (np.zeros(SHAPE), "one value throughout"),
        (np.full(SHAPE, "a"), "real numbers"),
        (np.full(SHAPE, None), "numpy.save"),
    ],
)
def test_an_unfit_baseline_is_refused(noisy, tmp_path, baseline, cause):
    np.save(tmp_path / "bad.npy", baseline)
    with pytest.raises(UserError, match=cause):
        judge_arrays(noisy(0), tmp_path / "bad.npy", noisy(0), None)


def test_the_command_needs_no_build(run, noisy, tmp_path, empty_cache):
    done = run("quality.py", "arrays", noisy(0), noisy(0.1), noisy(0.2), "--json", tmp_path / "out.json")
    assert done.returncode == 1 and not empty_cache.exists()
    assert json.loads((tmp_path / "out.json").read_text())["judgement"]["excess"] == pytest.approx(0.03, rel=0.1)
