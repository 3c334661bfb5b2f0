"""The machinery of the GPU tests, on any build: the worker runs what it is asked to, and the judges can fail."""

import numpy as np
import pytest

from kit.cases import LARGE_VALUES, LLAMA, PLAIN, PRODUCTS, Case
from kit.judges import agrees_with_reference, all_fired, distances, same_bits, within_spread
from kit.trials import Outcome, Trial, across, prompt

ROWS = np.random.default_rng(0).normal(size=(40, 256)).astype(np.float32)


def test_a_sequence_reads_its_own_text_in_any_company(runner):
    alone = Trial("alone", PLAIN["llama"], [prompt(1)] * 3, {0: 7})
    together = Trial("together", PLAIN["llama"], [across(range(2))] * 3, {1: 7})
    (stock,), (ours,) = runner.both([alone], [together])
    assert distances(stock.rows, ours.rows[1::2]).max() < 0.05
    assert distances(stock.rows, ours.rows[0::2]).min() > 1


def test_a_crash_costs_only_its_own_trial(runner):
    cases = (Case(LLAMA, watch=PRODUCTS), Case(LLAMA, {"misspelt": 1}), Case(LLAMA, watch=5))
    before, crashed, after = runner.flashrt([Trial("trial", case, [prompt(1)]) for case in cases])
    assert "misspelt" in crashed.crash
    assert before.rows.shape == after.rows.shape == (1, LLAMA.vocab)
    assert len({0, before.digest, after.digest}) == 3


def test_one_bit_is_a_difference(verdict):
    changed = ROWS.copy()
    changed.view(np.uint32)[3, 5] ^= 1
    verdict.add("equal", same_bits(ROWS, ROWS.copy()))
    verdict.conclude()
    verdict.add("changed", same_bits(ROWS, changed))
    with pytest.raises(pytest.fail.Exception, match="changed: 1 of 40 rows differ; in row 3, 1 of 256 logits"):
        verdict.conclude()


@pytest.mark.parametrize("rows", [ROWS[:0], ROWS * np.nan, ROWS * 0], ids=["none", "nan", "zeros"])
def test_rows_that_prove_nothing_are_not_equal(rows):
    assert list(same_bits(rows, rows))
    line = "frt-href b_qkv call 1 norm checked 9 worst 1.00e-07 bad 0"
    assert list(agrees_with_reference(Outcome(rows, log=line), ["b_qkv"]))


def test_missing_rows_are_a_difference():
    assert list(same_bits(ROWS[:1], ROWS[:0]))
    with pytest.raises(AssertionError):
        distances(ROWS, ROWS[:-1])


def test_a_silent_window_is_named_with_its_reason():
    outcome = Outcome(log="frt-decline lmhead at norm: too wide\nfrt-stats qkv fired=2\nfrt-stats lmhead fired=0\n")
    assert not list(all_fired(outcome, ["qkv"]))
    assert list(all_fired(outcome, ["qkv", "lmhead"])) == ["lmhead did not fire (too wide; qkv=2)"]


@pytest.mark.parametrize(("bad", "window", "problems"), [(0, "b_qkv", 0), (1, "b_qkv", 1), (0, "p_qkv", 1)])
def test_the_reference_must_speak_and_find_nothing_bad(bad, window, problems):
    outcome = Outcome(ROWS, log=f"frt-href b_qkv call 1 norm checked 9 worst 1.00e-07 bad {bad}\n")
    assert len(list(agrees_with_reference(outcome, [window]))) == problems


@pytest.mark.parametrize(
    ("lines", "excused"),
    [
        (["moe-part checked 9 worst 1.00e-06 bad 2"], True),
        (["moe-part checked 9 worst 3.00e-06 bad 2"], False),
        (["moe-part checked 9 worst inf bad 1"], False),
        (["moe-part checked 9 worst 0.00e+00 bad 9", "moe-part checked 9 worst 1.00e-06 bad 0"], False),
        (["ids checked 9 worst 0.00e+00 bad 1"], False),
        (["glu-rounding checked 9 worst 1.00e-06 flips 1 bad 1"], False),
        (["attention checked 9 worst 1.00e-06 bad 1"], False),
    ],
)
def test_large_values_excuse_only_small_errors_of_sums(lines, excused):
    outcome = Outcome(ROWS, log="".join(f"frt-href b_moeffn call 1 {line}\n" for line in lines))
    assert list(agrees_with_reference(outcome, ["b_moeffn"]))
    assert (not list(agrees_with_reference(outcome, ["b_moeffn"], LARGE_VALUES))) == excused


def test_closeness_allows_noise_but_no_drift_and_no_wrong_row():
    def noisy(size):
        return ROWS + size * np.random.default_rng(1).normal(size=ROWS.shape)

    spread = np.append(distances(ROWS, noisy(0.01)), 0.1)  # with one flip of routing
    assert not list(within_spread(distances(ROWS, noisy(0.02)), spread))
    assert "median" in next(within_spread(distances(ROWS, noisy(0.05)), spread))
    for wrong in (ROWS[0], np.nan):
        found = noisy(0.01)
        found[-1] = wrong
        assert any("worst" in line for line in within_spread(distances(ROWS, found), spread))
