"""`serve --fp8`."""

import json
from types import SimpleNamespace

import pytest

from ggml_flashrt.calibration import serving
from ggml_flashrt.calibration.calibrator import Calibrator
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model

HOPPER = SimpleNamespace(on_hopper=True)


@pytest.fixture
def calibrate(model, folder):
    def calibrate_for(length):
        calibrator = Calibrator(model, length)
        calibrator.calibrate([range(300, 316)], held_out=[range(500, 516)])
        return calibrator.path

    return calibrate_for


def test_it_takes_the_models_latest_whole_calibration_and_reports_the_copies(calibrate, model, capfd):
    older, newer = calibrate(32), calibrate(16)
    assert serving.fp8_switches(None, HOPPER, check_model(model), None) == {"FRT_FP8": str(newer)}
    assert "100% of the blocks' GEMM work, from copies of weights that take 12 MiB" in capfd.readouterr().err
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"fp8_share": 0.5}))
    assert serving.fp8_switches(None, HOPPER, check_model(model), None) == {"FRT_FP8": str(older)}


def test_with_none_it_calibrates_on_the_built_in_prompt(model, folder):
    switches = serving.fp8_switches(None, HOPPER, check_model(model), None)
    assert list(map(str, folder.iterdir())) == [switches["FRT_FP8"]]


def test_another_models_calibration_or_a_damaged_one_is_refused_in_one_line(calibrate, altered, model, run):
    path = calibrate(16)
    done = run("ggml-flashrt", "serve", "-m", altered(0, "blk.2.ffn_down.weight"), "--fp8-calibration", path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "for another model" in done.stderr
    path.write_text("{")
    done = run("ggml-flashrt", "serve", "-m", model, "--fp8-calibration", path)
    assert done.returncode == 2 and "damaged" in done.stderr


def test_without_hopper_it_is_refused(model):
    with pytest.raises(UserError, match="need a Hopper GPU"):
        serving.fp8_switches(None, SimpleNamespace(on_hopper=False), check_model(model), None)
