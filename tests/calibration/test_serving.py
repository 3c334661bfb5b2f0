"""`serve --fp8`."""

import json
import os
from types import SimpleNamespace

import pytest

from ggml_flashrt.calibration import serving, store
from ggml_flashrt.calibration.calibrator import Calibrator
from ggml_flashrt.calibration.first_prompt import MOST_PIECES, calibrate_on_prompt
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.serving.defaults import served_ubatch
from ggml_flashrt.serving.fp8 import Fp8
from ggml_flashrt.serving.settings import read_settings

HOPPER = SimpleNamespace(on_hopper=True)


@pytest.fixture
def calibrate(model, folder):
    def calibrate_for(length):
        calibrator = Calibrator(model, length)
        calibrator.calibrate([range(300, 316)], held_out=[range(500, 516)])
        return calibrator.path

    return calibrate_for


def switches(model, *flags, named=None):
    return Fp8(model, named).switches(None, HOPPER, read_settings(flags, {"XDG_CONFIG_HOME": os.devnull}))


def test_it_takes_the_calibration_for_its_ubatch_and_reports_the_copies(calibrate, model, capfd):
    older, newer = calibrate(32), calibrate(16)
    before = older.read_bytes()
    assert switches(model, "-ub", "32") == switches(model, "-ub", "16", named=older) == {"FRT_FP8": str(older)}
    assert switches(model, "-b", "16") == {"FRT_FP8": str(newer)}
    assert "100% of the blocks' GEMM work, from copies of weights that take 12 MiB" in capfd.readouterr().err
    assert older.read_bytes() == before


def test_with_no_whole_one_for_its_ubatch_it_calibrates_on_the_built_in_prompt(calibrate, model, capfd):
    other, damaged = calibrate(32), calibrate(16)
    damaged.write_text(json.dumps(json.loads(damaged.read_text()) | {"fp8_share": 0.5}))
    assert switches(model, "-ub", "16") == {"FRT_FP8": str(damaged)}
    assert store.read(damaged).key.sequence_length == 16
    assert f"{other} is not for a ubatch of 16" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("family", "flags", "ubatch"),
    [
        ("llama", "", 512),
        ("flint", "", 2048),
        ("flint", "-b 1024", 1024),
        ("flint", "--ubatch_size 256", 256),
        ("llama", "-ub 4096", 2048),
        ("llama", "-ub 0 -b 4096", 4096),
    ],
)
def test_the_ubatch_is_the_servers(tiny_model, family, flags, ubatch):
    settings = read_settings(flags.split(), {"XDG_CONFIG_HOME": os.devnull})
    assert served_ubatch(check_model(tiny_model(family)), True, settings) == ubatch


def test_a_ubatch_that_is_no_number_is_refused(model):
    with pytest.raises(UserError, match="--ubatch-size is 'many'"):
        switches(model, "-ub", "many")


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


def test_a_first_prompt_widens_the_built_in_scales_and_narrows_none(model, folder):
    calibrator = Calibrator(model, 16)
    alone = calibrator.calibrate([[300] * 16]).activation_scales
    before = calibrator.calibrate().activation_scales
    assert {alone[name] < scale for name, scale in before.items()} == {True, False}
    calibrate_on_prompt(model, 16, [300] * 400)
    after = store.read(calibrator.path)
    assert after.key.samples == 1 + MOST_PIECES
    assert after.activation_scales == {name: max(alone[name], scale) for name, scale in before.items()}


def test_a_first_prompt_never_replaces_scales_from_the_users_text(calibrate, model):
    path = calibrate(16)
    before = path.read_bytes()
    asked = Fp8(model, None, first_prompt=True)
    assert asked.switches(None, HOPPER, {"--ubatch-size": "16"}) == {"FRT_FP8": str(path)}
    calibrate_on_prompt(model, 16, range(300, 700))
    assert path.read_bytes() == before


def test_a_first_prompt_and_a_named_calibration_are_refused_together(model, run):
    done = run("ggml-flashrt", "serve", "-m", model, "--fp8-first-prompt", "--fp8-calibration", "scales.json")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "makes its own scales" in done.stderr
