"""The quality judge on a tiny model, whose reference is its own weights in F32."""

import json
from dataclasses import replace

import gguf
import pytest

from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize
from ggml_flashrt.models.writer import write_gguf

MODEL = replace(PRESETS["llama-tiny"], layers=1, scales=False)


@pytest.fixture
def judge(run, tmp_path):
    def run_judge(*words, reference=MODEL):
        synthesize(MODEL, tmp_path / "model.gguf")
        synthesize(reference, tmp_path / "packed.gguf")
        packed = check_model(tmp_path / "packed.gguf")
        values = (gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(packed.files[0]).tensors)
        write_gguf(tmp_path / "f32.gguf", packed.metadata, [replace(t, type="F32") for t in packed.tensors], values)
        models = ("-m", tmp_path / "model.gguf", "--reference", tmp_path / "f32.gguf")
        sizes = ("--contexts", 48, "--positions", 32, "-ub", 16)
        return run("quality.py", "logits", *models, *sizes, "--json", tmp_path / "out.json", *words)

    return run_judge


def test_the_real_builds_pass_near_the_reference(judge, tmp_path):
    done = judge()
    assert done.returncode == 0, done.stdout + done.stderr
    paths = json.loads((tmp_path / "out.json").read_text())["paths"]
    assert [path["step"] for path in paths] == [16, 1]
    for path in paths:
        distance = path["judgement"]["distances"]["candidate from reference"]
        assert 0 < distance["loss"] < 0.01 and distance["least_cosine"] > 0.99


@pytest.mark.parametrize(
    ("fault", "message"),
    [("skew", "beyond the yardstick"), ("nan", "not finite"), ("crash", "FlashRT cannot run")],
)
def test_a_planted_fault_fails(judge, faulty, fault, message):
    done = judge("--set", f"PLANT_FAULT={fault}")
    assert done.returncode == 1
    assert message in done.stdout + done.stderr


def test_unfit_inputs_are_refused(judge, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    for done, cause in (
        (judge("-f", tmp_path / "short.txt"), "of the 49 tokens needed"),
        (judge(reference=replace(MODEL, vocab=1024)), "another vocabulary"),
    ):
        assert done.returncode == 2 and cause in done.stderr.splitlines()[-1]
    assert not (tmp_path / "out.json").exists()


def test_a_context_that_cannot_run_keeps_those_before_it(judge, tmp_path):
    (tmp_path / "text").write_text("A few words. " * 20)
    assert judge("-f", tmp_path / "text", "--contexts", "48,4096").returncode == 2
    assert [path["step"] for path in json.loads((tmp_path / "out.json.partial").read_text())["paths"]] == [16, 1]


def test_constant_logits_are_refused(judge, with_zeros, tmp_path):
    synthesize(MODEL, tmp_path / "whole.gguf")
    done = judge("-m", with_zeros(tmp_path / "whole.gguf", "output_norm.weight"))
    assert done.returncode == 2 and "with-zeros.gguf gives constant logits" in done.stderr
