"""Calibration of tiny models, against numpy, and its cache."""

import json
from itertools import count

import numpy as np
import pytest

from ggml_flashrt.calibration import store
from ggml_flashrt.calibration.calibrator import Calibrator
from ggml_flashrt.calibration.forward import STEP
from ggml_flashrt.calibration.spec import TensorSpec
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model

QUERY = "blk.0.attn_q.weight"
SAMPLES = [[5, 6], [7, 8], [9, 10]]

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture(scope="module")
def query_amax(weights, normed_embeddings):
    """For each token, the amax of the first layer's input."""
    return np.abs(normed_embeddings * weights["blk.0.attn_norm.weight"]).max(1)


@pytest.mark.parametrize("position", [0, STEP])
def test_scales_match_numpy_over_all_steps(model, weights, query_amax, position):
    tokens = np.full(STEP + 1, query_amax.argmin())
    tokens[position] = query_amax.argmax()
    calibration = Calibrator(model).calibrate([tokens], held_out=SAMPLES)
    assert calibration.activation_scales[QUERY] == pytest.approx(query_amax.max() / 448, rel=1e-5)
    matrices = {name: values for name, values in weights.items() if values.ndim == 2 and "embd" not in name}
    assert calibration.weight_scales == {name: np.abs(m).max() / np.float32(448) for name, m in matrices.items()}


def test_experts_and_a_tied_head_get_scales(tiny_model):
    path = tiny_model("granitemoe")
    matrices = {tensor.name for tensor in check_model(path).tensors if len(tensor.shape) > 1}
    calibration = Calibrator(path, 8).calibrate(SAMPLES[:1])
    assert set(calibration.alphas) == matrices
    assert {name for name in matrices if "_exps" in name or "embd" in name} <= set(calibration.not_covered)


@pytest.mark.parametrize(("percentile", "warns"), [(50, False), (99.9, True), (100, False)])
def test_percentile_of_an_endless_iterable(model, query_amax, capsys, percentile, warns):
    calibrator = Calibrator(model, 8)
    calibrator.calibrate_with_real_data(([token] for token in count(5)), percentile, max_samples=3, verbose=True)
    scale = pytest.approx(np.percentile(query_amax[5:8], percentile) / 448, rel=1e-5)
    assert calibrator.precision_spec[f"{QUERY}:input"] == TensorSpec("F8_E4M3", scale, "percentile", 3, percentile)
    notices = capsys.readouterr().err
    assert ("Warning" in notices) == warns
    assert f"{query_amax[5:8].min():.4g}" in notices


def test_the_first_real_input_replaces_the_prompt_once(model, query_amax):
    calibrator = Calibrator(model, 8, recalibrate_on_first_input=True)
    calibrator.calibrate()
    first = calibrator.calibration_for([5])
    assert first.activation_scales[QUERY] == pytest.approx(query_amax[5] / 448, rel=1e-5)
    assert calibrator.calibration_for([6]) is first
    assert calibrator.precision_spec[f"{QUERY}:input"].method == "single_frame"


@pytest.mark.parametrize(
    "change", [{"samples": SAMPLES[:2]}, {"percentile": 50}, {"held_out": [[4]]}, {"recalibrate": True}]
)
def test_only_the_same_request_is_reused(model, change):
    first, calibrator = Calibrator(model, 8).calibrate(SAMPLES), Calibrator(model, 8)
    assert calibrator.calibrate(SAMPLES) == first
    assert calibrator.from_cache
    calibrator.calibrate(**{"samples": SAMPLES} | change)
    assert not calibrator.from_cache


def test_damage_and_other_versions_are_not_reused(model, monkeypatch):
    calibrator = Calibrator(model, 8)
    calibration = calibrator.calibrate(SAMPLES[:1])
    path, good = calibrator.path, calibrator.path.read_text()
    for damaged in (good[:-20], "[]", good.replace(QUERY, "other"), good.replace('"version": 1', '"version": 2')):
        path.write_text(damaged)
        assert store.load(path, calibration.key) is None
    assert calibrator.calibrate(SAMPLES[:1]) == calibration
    assert path.read_text() == good
    monkeypatch.setattr(store, "FORMAT_VERSION", 3)
    assert store.load(path, calibration.key) is None


def test_a_fine_tune_and_another_length_have_their_own_files(model, altered):
    tuned = altered(1, "blk.2.ffn_up.weight")
    assert tuned.read_bytes()[: store.HEAD_BYTES] == model.read_bytes()[: store.HEAD_BYTES]
    assert len({Calibrator(model).path, Calibrator(tuned).path, Calibrator(model, 8).path}) == 3


@pytest.mark.parametrize(
    ("samples", "cause"), [([], "no samples"), (["a", " "], "2 is empty"), ([[np.nan]], "whole"), ([[-1]], "from 0")]
)
def test_bad_samples(model, folder, samples, cause):
    with pytest.raises(UserError, match=cause):
        Calibrator(model, 8).calibrate(samples)
    assert not list(folder.glob("*"))


def test_non_finite_activations_name_the_place(altered, folder):
    broken = altered(0xFF, "output_norm.weight")
    with pytest.raises(UserError, match=r"NaN or infinite values at the input of output\.weight"):
        Calibrator(broken).calibrate(SAMPLES)
    assert not list(folder.glob("*"))


def test_the_command_writes_then_reuses(run, model, tmp_path, folder):
    (tmp_path / "a.jsonl").write_text('{"text": "The first document."}\n"Half a pair: \\ud83d"\n')
    line = ("ggml-flashrt", "calibrate", "-m", model, "-f", tmp_path / "a.jsonl", "--sequence-length", 8)
    assert run(*line).stdout.startswith("Wrote")
    (path,) = folder.iterdir()
    stored = json.loads(path.read_text())
    assert (path.name, stored["samples"]) == (f"{stored['checkpoint_hash']}_Se8.json", 2)
    again = run(*line, "--table").stdout
    assert f"Reused {path}" in again
    figures = stored["fidelity"]["fp8_to_model"]
    assert f"{figures['cosine']:.5f}" in again
    assert f"{figures['largest_difference']:.3g}" in again
    assert "give its 16-bit original as --reference" in again
    assert f"{stored['activation_scales'][QUERY]:g}" in again


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("\n", (), "holds no text"),
        ('{"text": ""}', (), "is empty"),
        ('"a"\n{"text": NaN}', (), "line 2"),
        ("words", (), "not JSON"),
        ('"a"', ("--percentile", "nan"), "0 to 100"),
        ('"a"', ("--held-out", "a.jsonl"), "among the samples"),
        ('"a"', ("--folder", "a.jsonl"), "cannot make"),
    ],
)
def test_bad_input_gets_one_line(run, model, tmp_path, folder, monkeypatch, content, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(content)
    done = run("ggml-flashrt", "calibrate", "-m", model, "-f", "a.jsonl", *options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
    assert not folder.exists()


def test_constant_logits_get_no_calibration(folder, model, with_zeros):
    with pytest.raises(UserError, match="constant logits"):
        Calibrator(with_zeros(model, "output_norm.weight"), 16).calibrate()
    assert not list(folder.iterdir())
