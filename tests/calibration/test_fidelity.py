"""The comparison of logits, and the choice of products that stay in 16 bits."""

from dataclasses import astuple

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from ggml_flashrt.calibration import fidelity, selection
from ggml_flashrt.calibration.calibrator import Calibrator
from ggml_flashrt.calibration.report import report_lines, shortfalls
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.tensors import Tensor
from ggml_flashrt.models.writer import write_gguf

SAMPLES = [range(300, 316), range(400, 416)]
HELD_OUT = [range(500, 532)]
SPOILER = "blk.1.ffn_up.weight"


@pytest.fixture
def original(model, weights, tmp_path):
    """A function that writes the model in BF16, with some tensors changed."""

    def write(changes=None):
        values = {
            name: array * weights.get(name.removesuffix("weight") + "scale", 1)
            for name, array in weights.items()
            if name.endswith(".weight")
        }
        for name, change in (changes or {}).items():
            change(values[name])
        tensors = [
            Tensor(name, "BF16" if array.ndim > 1 else "F32", array.shape[::-1]) for name, array in values.items()
        ]
        chunks = (quants.quantize(values[tensor.name], GGMLQuantizationType[tensor.type]) for tensor in tensors)
        metadata = {key: value for key, value in check_model(model).metadata.items() if "tensor_extra" not in key}
        write_gguf(tmp_path / "bf16.gguf", metadata, tensors, chunks)
        return tmp_path / "bf16.gguf"

    return write


@pytest.fixture
def spoilt(original):
    """One huge weight, which meets only zeros, takes the whole range of E4M3 from the rest of its matrix."""
    return original({"blk.1.ffn_norm.weight": lambda norm: norm.put(0, 0), SPOILER: lambda up: up.put(0, 1e9)})


def test_figures_of_known_logits():
    steps = [([[3, 4]], [[4, 3]]), ([[1, 0]], [[3, 2]])]
    figures = fidelity.summarize([fidelity.position_figures(*map(np.float32, step)) for step in steps])
    cosines = (24 / 25, 3 / 13**0.5)
    assert astuple(figures) == pytest.approx((2, np.mean(cosines), cosines[1], 0, 2, np.tanh(0.5) / 2, 0.5))


def test_a_product_that_spoils_the_logits_stays_in_16_bits(spoilt, folder):
    calibrator = Calibrator(spoilt)
    calibration = calibrator.calibrate(SAMPLES, 100, held_out=HELD_OUT)
    assert calibration.kept_in_16_bits == [SPOILER]
    assert calibration.not_covered == ["output.weight"]
    sizes = {tensor.name: np.prod(tensor.shape) for tensor in check_model(spoilt).tensors}
    in_fp8 = sum(sizes[name] for name in calibration.in_fp8)
    assert calibration.fp8_share == pytest.approx(in_fp8 / (in_fp8 + sizes[SPOILER]))
    assert fidelity.TARGET_COSINE <= calibration.fidelity[fidelity.FP8_TO_MODEL].cosine < 1
    assert not list(shortfalls(calibration))
    assert "  ffn_up.weight of block 1" in report_lines(calibration, "")
    assert [calibrator.precision_spec[name].type for name in (SPOILER, "blk.0.ffn_up.weight")] == ["BF16", "F8_E4M3"]


def test_left_in_fp8_it_shows_in_the_report(spoilt, folder, monkeypatch):
    monkeypatch.setattr(selection, "SAFE_COSINE", -1)
    calibration = Calibrator(spoilt).calibrate(SAMPLES, 100, held_out=HELD_OUT)
    assert calibration.fp8_share == pytest.approx(1)
    (warning,) = shortfalls(calibration)
    assert "cosine is below" in warning


def test_the_choice_is_the_same_for_any_samples(original, folder, monkeypatch):
    monkeypatch.setattr(selection, "SAFE_COSINE", 0.99999)  # which random weights miss, with no product standing out
    path = original()
    one, other = (Calibrator(path).calibrate(texts, 100, held_out=HELD_OUT) for texts in (SAMPLES, ["other words"]))
    assert one.activation_scales != other.activation_scales
    assert one.kept_in_16_bits == other.kept_in_16_bits != []


def test_the_share_to_keep_may_be_given(spoilt, folder):
    calibrator = Calibrator(spoilt)
    chosen, given = (calibrator.calibrate(SAMPLES, 100, held_out=HELD_OUT, keep=keep) for keep in (None, 0.5))
    assert SPOILER in given.kept_in_16_bits and 0.5 <= given.fp8_share < 0.6 < chosen.fp8_share
    with pytest.raises(UserError, match="from 0 to 1"):
        calibrator.calibrate(SAMPLES, keep=20)


def test_a_quantized_model_is_also_compared_with_its_original(model, original, folder):
    negated = original({"output.weight": lambda head: np.negative(head, out=head)})
    figures = Calibrator(model, reference=negated).calibrate(SAMPLES, 100, held_out=HELD_OUT).fidelity
    assert {name: round(figure.cosine, 2) for name, figure in figures.items()} == {
        fidelity.FP8_TO_MODEL: 1,
        fidelity.FP8_TO_REFERENCE: -1,
        fidelity.MODEL_TO_REFERENCE: -1,
    }
    assert figures[fidelity.MODEL_TO_REFERENCE].cosine < figures[fidelity.FP8_TO_REFERENCE].cosine


def test_a_reference_must_be_unquantized_and_share_the_vocabulary(model, original, tiny_model):
    with pytest.raises(UserError, match="is quantized"):
        Calibrator(model, reference=model)
    with pytest.raises(UserError, match="another vocabulary"):
        Calibrator(tiny_model("granitemoe"), reference=original())


def test_samples_do_not_count_as_held_out(model, folder):
    calibration = Calibrator(model).calibrate([[5, 6, 7]], held_out=[[5, 6], [8]])
    assert calibration.fidelity[fidelity.FP8_TO_MODEL].positions == 1
    with pytest.raises(UserError, match="hold out other text"):
        Calibrator(model).calibrate([[5, 6, 7]], held_out=[[5, 6, 7]])


def test_non_finite_logits_are_refused(original, folder):
    path = original({"token_embd.weight": lambda rows: rows[500].fill(np.nan)})
    with pytest.raises(UserError, match="NaN or infinite"):
        Calibrator(path).calibrate(SAMPLES, 100, held_out=HELD_OUT)
    assert not list(folder.glob("*"))
