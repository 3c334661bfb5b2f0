"""The FP8 windows compute what the calibration's arithmetic says."""

import re
from functools import partial

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.calibration.emulation import SATURATED
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from kit.fp8 import INPUT_SCALES, are_numpys, calibrate, compute, input_rows

pytestmark = pytest.mark.gpu
COPIED = re.compile(r"copies of weights take (\S+) MiB")


@pytest.fixture
def calibrated(host, hopper, tmp_path):
    """A function that writes a calibration of the weights, and gives their W8A8 product in numpy."""
    return partial(calibrate, host, tmp_path / "scales.json")


@pytest.fixture
def run_graphs(host, tmp_path):
    def run_with(kind, token_counts, **switches):
        switches = STATS_ON | {"FRT_FP8": str(tmp_path / "scales.json")} | switches
        return call_in_process(Rig(host), host.flashrt, partial(compute, kind, token_counts), switches)

    return run_with


@pytest.mark.parametrize("kind", [Type.NVFP4, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_products_are_numpys_and_saturated_values_are_counted(calibrated, run_graphs, kind):
    product, token_counts = calibrated(kind), (10, 50, 70, 129, 3000, 9000)
    done = run_graphs(kind, token_counts, FRT_FP8_MIN_TOKENS="2")
    assert set(fire_counts(done.log)) == {"f_matmul", "f_denseffn"}
    counts = [int(count) for name, count in SATURATED.findall(done.log) if name == "lone"]
    for tokens, (lone, ffn), count in zip(token_counts, done.result, counts[::-1], strict=True):
        x = input_rows(tokens)
        assert are_numpys(product, x, lone, ffn)
        assert count == 3 * np.count_nonzero(~(np.abs(x * (np.float32(1) / np.float32(INPUT_SCALES["lone"]))) <= 464))
    assert COPIED.findall(done.log) == ["5.5", "4.4", "3.3", "2.2", "1.1", "0.0"]  # each goes with its buffer


@pytest.mark.parametrize("tokens", [20, 200])
def test_with_no_cache_the_bits_are_the_same_and_no_copy_is_kept(calibrated, run_graphs, tokens):
    calibrated(Type.NVFP4)
    run = partial(run_graphs, Type.NVFP4, [tokens, tokens], FRT_FP8_MIN_TOKENS="2")
    kept, remade = (run(GGML_CUDA_FLASHRT_NO_CACHE=value) for value in "01")
    assert all(map(np.array_equal, kept.result[0], remade.result[0]))
    assert [COPIED.findall(done.log)[0] for done in (kept, remade)] == ["1.1", "0.0"]


@pytest.mark.parametrize(("spoilt", "reason"), [(False, "it is for another model"), (True, "parse error")])
def test_a_file_for_other_weights_or_a_broken_one_is_refused(calibrated, run_graphs, tmp_path, spoilt, reason):
    calibrated(Type.F16)
    if spoilt:
        (tmp_path / "scales.json").write_text("{")
    done = run_graphs(Type.NVFP4, [200])
    assert re.search(f"FP8 is off.*{reason}", done.log)
    assert set(fire_counts(done.log)) == {"p_matmul", "p_denseffn"}
