"""Awkward sizes and values, in every weight format."""

import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.ggml import new_graph
from ggml_flashrt.host.graph import empty_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.process import call_in_process, python_path
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from kit.formats import BATCHES, SIZES, VALUES, windows_due
from kit.judges import Verdict, agrees_with_reference, all_fired, same_bits, telling
from kit.products import GAINS, Products, compute_each, each_taken
from kit.runner import Runner
from kit.trials import TRIAL_MARK, Outcome, Trial, prompt

CASES = SIZES | VALUES
CHECKED_BATCHES = BATCHES[2:]  # the reference speaks from four tokens on
TOLERANCE = 0.03  # of a row's size; the CPU rounds activations to 8 bits
MEMCHECK = "compute-sanitizer --tool memcheck --report-api-errors no --show-backtrace no --kernel-name kns=flashrt"
NO_BAD_ACCESS = "ERROR SUMMARY: 0 errors"


def computed(host: Builds, build: Path, every: list[Products], plain_on_cpu: bool = False) -> list[Outcome]:
    done = call_in_process(Rig(host), build, partial(compute_each, every, plain_on_cpu=plain_on_cpu), STATS_ON)
    return [Outcome(rows, log=log) for rows, log in zip(done.result, done.log.split(TRIAL_MARK)[1:], strict=True)]


def wrong_rows(products: Products, plain: np.ndarray, found: np.ndarray) -> Iterator[str]:
    """A product is linear, so the CPU's result on plain rows tells those of large rows and of zeros."""
    assert telling(plain)
    expected = plain.astype(float) * products.gains
    right = np.linalg.norm(found - expected, axis=1) <= TOLERANCE * np.linalg.norm(expected, axis=1)
    for gain in np.unique(products.gains[~right]):
        yield f"{np.count_nonzero(products.gains[~right] == gain)} rows with a gain of {gain:g} are wrong"


@pytest.mark.parametrize("name", SIZES)
def test_windows_match_the_models(match: Callable, name: str) -> None:
    for tokens in (1, *BATCHES):
        assert set(windows_due(SIZES[name], tokens)) <= set(match(SIZES[name], tokens).counts()), tokens


@pytest.mark.usefixtures("llama")
def test_windows_match_the_lone_products(host: Builds) -> None:
    for products in each_taken((1, *BATCHES)):
        with new_graph(host.flashrt, cpu=True) as builder, empty_graph(Probe(host.probe)) as graph:
            products.build(builder)
            builder.allocate()
            for node in builder.nodes():
                graph.add(node)
            assert graph.match().counts() == Counter(products.windows), products


def test_an_overflow_and_a_stray_value_in_a_zero_row_are_seen(host: Builds) -> None:
    products = Products("Q8_0", 512, False, (2, 3))
    (plain,) = computed(host, host.stock, [products], plain_on_cpu=True)
    (found,) = computed(host, host.stock, [products])
    assert list(wrong_rows(products, plain.rows, found.rows)) == []
    assert list(wrong_rows(products, plain.rows, found.rows + 1e-9)) == ["1 rows with a gain of 0 are wrong"]
    overflowed = np.where(abs(found.rows) > 65504, np.nan, found.rows)
    assert list(wrong_rows(products, plain.rows, overflowed)) == ["2 rows with a gain of 131072 are wrong"]


@pytest.mark.gpu
def test_one_token_has_stocks_bits(runner: Runner, verdict: Verdict) -> None:
    trials = [Trial(name, case, [prompt(1)] * 6) for name, case in CASES.items()]
    for trial, stock, ours in zip(trials, *runner.both(trials, trials), strict=True):
        if verdict.finished(trial.name, stock, ours):
            verdict.add(trial.name, same_bits(stock.rows, ours.rows))
            verdict.add(trial.name, all_fired(ours, windows_due(trial.case, 1)))
    verdict.conclude()


@pytest.mark.gpu
def test_batches_have_no_bad_value(host: Builds, runner: Runner, verdict: Verdict) -> None:
    checks = [
        (Trial(f"{name} at {tokens}", case, [prompt(tokens)]), windows)
        for name, case in CASES.items()
        for tokens in CHECKED_BATCHES
        if (windows := windows_due(case, tokens, host.on_hopper))
    ]
    for (trial, windows), ours in zip(checks, runner.flashrt([each for each, _ in checks], REFERENCE_ON), strict=True):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, agrees_with_reference(ours, windows, trial.case.worst))
    verdict.conclude()


@pytest.mark.gpu
def test_lone_products_of_one_token_equal_stocks(host: Builds, verdict: Verdict) -> None:
    """Where stock overflows, so must the window."""
    every = each_taken([1] * len(GAINS))
    for products, stock, ours in zip(
        every, *(computed(host, b, every) for b in (host.stock, host.flashrt)), strict=True
    ):
        assert telling(stock.rows[products.gains[:, 0] == 1])
        verdict.add(products, [] if np.array_equal(stock.rows, ours.rows, equal_nan=True) else ["the values differ"])
        verdict.add(products, all_fired(ours, products.windows))
    verdict.conclude()


@pytest.mark.gpu
def test_lone_products_of_batches_are_right(host: Builds, verdict: Verdict) -> None:
    every = each_taken(BATCHES, host.on_hopper)
    plain = computed(host, host.stock, every, plain_on_cpu=True)
    for products, expected, ours in zip(every, plain, computed(host, host.flashrt, every), strict=True):
        verdict.add(products, wrong_rows(products, expected.rows, ours.rows))
        verdict.add(products, all_fired(ours, products.windows))
    verdict.conclude()


@pytest.mark.sanitizer
def test_no_kernel_reads_past_the_rows_of_a_model(host: Builds, runner: Runner, verdict: Verdict) -> None:
    trials = [Trial(name, case, [prompt(tokens) for tokens in (1, *BATCHES)]) for name, case in SIZES.items()]
    outcomes, log = runner.work(host.flashrt, trials, wrapper=MEMCHECK.split())
    for trial, ours in zip(trials, outcomes, strict=False):
        if verdict.finished(trial.name, ours):
            due = {name for tokens in (1, *BATCHES) for name in windows_due(trial.case, tokens, host.on_hopper)}
            verdict.add(trial.name, all_fired(ours, sorted(due)))
    verdict.conclude()
    assert NO_BAD_ACCESS in log, [line for line in log.splitlines() if line.startswith("=====")][:12]


@pytest.mark.sanitizer
def test_no_kernel_reads_past_a_matrix_at_the_end_of_its_buffer(host: Builds) -> None:
    command = [*MEMCHECK.split(), sys.executable, "-P", "-m", "kit.products", str(host.flashrt), str(host.on_hopper)]
    environment = Rig(host).environment(host.flashrt, STATS_ON) | python_path()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert (NO_BAD_ACCESS in done.stdout, done.returncode) == (True, 0), done.stdout[:2000] + done.stderr[-500:]
    due = {window for products in each_taken((1, *BATCHES), host.on_hopper) for window in products.windows}
    assert due <= set(fire_counts(done.stderr))
