"""What release 0.1.0 stored still opens whole. Never change a file in released/: add the next release's beside it.

The bindings, pins, golden and results are that release's own. Its code wrote the calibration, for `llama-tiny`, and
the self-check record, from a made-up verdict.
"""

import hashlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from ggml_flashrt.calibration import store
from ggml_flashrt.calibration.calibrator import Calibrator
from ggml_flashrt.doctor.selfcheck import record as records
from ggml_flashrt.documents import read_document
from ggml_flashrt.gates.bindings import read_bindings
from ggml_flashrt.gates.golden import Golden, read_golden
from ggml_flashrt.gates.pins import Pins
from ggml_flashrt.results.stored import read_kernels, read_speeds

RELEASED = Path(__file__).with_name("released")


def assert_holds(opened, stored):
    """Every stored value is there. A later release may add keys."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "version"}:
            assert_holds(opened[key], stored[key])
    else:
        assert opened == stored


def assert_whole(document, path):
    assert_holds(asdict(document), yaml.safe_load(path.read_text()))


def test_a_binding():
    assert_whole(read_bindings(RELEASED / "bindings", ())["flint"], RELEASED / "bindings" / "flint.yaml")


def test_pins():
    assert_whole(read_document(RELEASED / "pins.yaml", "pins", Pins), RELEASED / "pins.yaml")


def test_a_golden_is_for_todays_preset_and_build(tiny_model):
    path = RELEASED / "golden.yaml"
    setup = read_document(path, "golden", Golden).setup | {
        "model_sha256": hashlib.sha256(tiny_model("llama").read_bytes()).hexdigest(),
        "build": "CUDA : ARCHS = 900 | USE_GRAPHS = 1 | FA_QUANTS = q4_0-q4_0,q8_0-q8_0,f16-f16 | NATIVE_FP8 = 1",
    }
    assert_whole(read_golden(path, setup), path)


def test_a_calibration_is_reused(tiny_model, tmp_path, empty_cache):
    (path,) = shutil.copytree(RELEASED / "calibration", tmp_path / "scales").iterdir()
    stored = json.loads(path.read_text())
    calibrator = Calibrator(tiny_model("llama"), 16, path.parent)
    calibration = calibrator.calibrate([[1, 504, 29], [1, 700, 800]], percentile=100, held_out=[[1, 900, 901]])
    assert calibrator.from_cache and calibration == store.read(path)
    del stored["checksum"]
    assert_holds(asdict(calibration) | asdict(calibration.key) | {"alphas": calibration.alphas}, stored)


def test_a_self_check_record_is_shown_and_recalled(empty_cache):
    (path,) = shutil.copytree(RELEASED / "self-check", empty_cache / "self-check").iterdir()
    record = records.latest_record()
    assert_whole(record, path)
    windows = [SimpleNamespace(name=name) for name in (*record.passed, *record.failed, *record.not_checked)]
    assert records.recall(SimpleNamespace(windows=windows), record.key) == record


def test_throughput_results():
    path = RELEASED / "results" / "throughput.json"
    speedups = [row["speedup"] for row in json.loads(path.read_text())["rows"]]
    assert [row.speedup for row in read_speeds(path).rows] == pytest.approx(speedups)


def test_served_results():
    path = RELEASED / "results" / "served.json"
    loads = [load for sweep in json.loads(path.read_text())["sweeps"] for load in sweep["loads"]]
    speedups = [figure["speedup"] for load in loads for figure in load["figures"] if figure["unit"] == "tok/s"]
    assert [row.speedup for row in read_speeds(path).rows] == pytest.approx(speedups)


def test_kernel_results():
    path = RELEASED / "results" / "kernel-bench.json"
    seconds = [row["flashrt"]["seconds"] for row in json.loads(path.read_text())["rows"]]
    assert [row.flashrt.seconds for row in read_kernels(path).rows] == seconds
