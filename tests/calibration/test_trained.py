"""Calibration of a trained model, whose outliers no random weights have."""

import json
from pathlib import Path

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.models import huggingface
from ggml_flashrt.text import mixed_text

NAME = Path("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def smollm2(tmp_path):
    """The model as a BF16 GGUF."""
    pytest.importorskip("transformers", reason="needs the hf extra")
    try:
        source = huggingface.model_folder(NAME)
    except UserError as error:
        pytest.skip(f"no trained model was calibrated: {error.message}")
    return huggingface.convert(source, NAME, tmp_path)


def test_smollm2_keeps_its_logits_with_most_work_in_fp8(run, smollm2, folder, tmp_path):
    (tmp_path / "text.txt").write_text(mixed_text(), encoding="utf-8")
    done = run("ggml-flashrt", "calibrate", "-m", smollm2, "-f", tmp_path / "text.txt", "--sequence-length", 128)
    assert done.returncode == 0, done.stderr
    (path,) = folder.iterdir()
    stored = json.loads(path.read_text())
    assert len(stored["alphas"]) == 30 * 7 + 1
    assert {"blk.28.ffn_up.weight", "blk.29.ffn_gate.weight", "blk.29.ffn_up.weight"} <= set(
        stored["kept_in_16_bits"]
    ), done.stdout
    # With every product in FP8 the cosine is 0.995. The text, and so the last digit, varies with Python's version.
    assert 0.997 <= stored["fidelity"]["fp8_to_model"]["cosine"] < 1, done.stdout
    assert stored["fp8_share"] >= 0.75, done.stdout
