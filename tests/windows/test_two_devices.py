"""A model on two devices has stock's bits. They are virtual ones on a GPU, and without one, two RPC servers."""

from functools import partial

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, counts_by_context
from kit.judges import agrees_with_reference, same_bits
from kit.splits import SPLITS, play_split
from kit.trials import Outcome

TWO_DEVICES = {"GGML_CUDA_DEVICES": "2"}


@pytest.fixture(params=SPLITS)
def play(request, host, model_file):
    split = SPLITS[request.param]
    work = partial(play_split, split, model_file(split.preset))
    return lambda build, switches: call_in_process(Rig(host, verbose=True), build, work, TWO_DEVICES | switches)


def test_the_exact_level_has_stocks_bits_and_both_devices_run_windows(host, play):
    exact = STATS_ON | {"GGML_FLASHRT_NO_BATCHED": "1"}
    stock, ours = play(host.stock, exact), play(host.flashrt, exact)
    assert list(same_bits(stock.result, ours.result)) == []
    assert sum("qkv" in counts for counts in counts_by_context(ours.log)) == (2 if host.devices else 0)


@pytest.mark.gpu
def test_the_reordered_level_has_no_bad_value(host, play):
    ours = play(host.flashrt, REFERENCE_ON)
    assert list(agrees_with_reference(Outcome(ours.result, log=ours.log), ["b_qkv"])) == []
