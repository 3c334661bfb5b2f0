"""The presets that copy published files."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType, quants

from ggml_flashrt.bench.floor import floor_speed
from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.cli.synth import synth
from ggml_flashrt.host.binding import load_model
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.models.hyperparameters import hyperparameters
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.layers import Weight
from ggml_flashrt.models.layout import model_tensors
from ggml_flashrt.models.published import ALL_PRESETS, PUBLISHED
from ggml_flashrt.models.random_weights import RandomWeights
from ggml_flashrt.text import mixed_text

# Every family, and every type.
SAMPLE = ["qwen35-27b", "qwen35-35b-fp8", "gemma4-26b", "nemotron-30b", "gpt-oss-20b", "qwen3-30b-q4km"]
# Tokens a second at 3.35 TB/s, at depth 0 and 32,768, worked out apart from this code from the real files' shapes.
FLOORS = {
    "qwen35-27b": (217, 191),
    "qwen35-27b-q8": (182, 163),
    "qwen35-27b-fp8": (187, 167),
    "qwen35-27b-q4km": (208, 183),
    "qwen35-35b": (1334, 1053),
    "qwen35-35b-fp8": (1378, 1080),
    "qwen35-35b-q4km": (1590, 1206),
    "gemma4-26b": (596, 516),
    "gemma4-31b": (151, 130),
    "nemotron-30b": (977, 923),
    "gpt-oss-20b": (1301, 990),
    "qwen3-30b": (1521, 618),
    "qwen3-30b-q8": (1417, 600),
    "qwen3-30b-q4km": (1745, 652),
}


def floor(preset, depth, *cache):
    model = Model(preset.family, tuple(model_tensors(preset)), hyperparameters(preset), (Path(),))
    return floor_speed(model, Point("", "", 0, 1, 1, depth), 3.35e12, KvCache(*cache))


def kinds_of_tensor(preset):
    return {tensor.name.split(".", 2)[-1] for tensor in model_tensors(preset)}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_token_moves_the_bytes_that_it_does_in_the_real_file(name):
    assert (floor(PUBLISHED[name], 0), floor(PUBLISHED[name], 32_768)) == pytest.approx(FLOORS[name], rel=0.005)


def test_the_floor_follows_the_cache_and_not_the_draft_block():
    preset = PUBLISHED["qwen35-35b"]
    assert floor(replace(preset, draft_block=True), 32_768) == floor(preset, 32_768)
    f16, q8_0 = (1 / floor(preset, 32_768, kind, kind) - 1 / floor(preset, 0) for kind in ("f16", "q8_0"))
    assert q8_0 / f16 == pytest.approx(34 / 64)


@pytest.mark.parametrize("name", ["flint", *PUBLISHED])
def test_four_layers_and_the_tiny_form_have_every_kind_of_layer(name):
    full = ALL_PRESETS[name]
    for cut in (replace(full, layers=4), ALL_PRESETS[f"{name}-tiny"]):
        assert kinds_of_tensor(cut) == kinds_of_tensor(full)
        assert set(cut.layer_kinds) == set(full.layer_kinds)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "MXFP4"])
def test_random_blocks_have_their_intended_size(kind):
    (data, *_) = RandomWeights(PUBLISHED["qwen3-30b"]).chunks(Weight("w", kind, (4096, 64), "matrix", 0.002))
    values = quants.dequantize(data, GGMLQuantizationType[kind])
    assert values.std() == pytest.approx(0.002, rel=0.15)
    assert abs(values.mean()) < 0.0001


@pytest.mark.parametrize("name", SAMPLE)
def test_logits_are_finite_and_follow_the_text_in_each_sequence(llama, tiny_model, name):
    with (
        load_model(llama, tiny_model(name)) as model,
        model.context(n_ctx=512, n_seq_max=2, n_threads_batch=1) as context,
    ):
        tokens = model.tokenize(mixed_text()[2000:2400])[:48]
        first = context.decode(tokens[:24], sequences=[0] * 24).copy()
        second = context.decode(tokens[24:47] + tokens[23:24], sequences=[1] * 24)
        assert np.isfinite(first).all() and np.isfinite(second).all()
        assert 1 < first.std() < 3
        assert len(set(first.argmax(axis=1)) | set(second.argmax(axis=1))) > 15
        assert np.abs(first[-1] - second[-1]).max() > 0.1  # the same token after other ones


def test_a_draft_block_loads_after_the_fewest_layers(llama, tmp_path):
    out = tmp_path / "model.gguf"
    assert CliRunner().invoke(synth, ["qwen35-35b-tiny", str(out), "--layers", "2", "--mtp"]).exit_code == 0
    types = {tensor.name: tensor.type for tensor in check_model(out).tensors}
    assert (types["blk.1.attn_q.weight"], types["blk.2.nextn.eh_proj.weight"]) == ("Q8_0", "BF16")
    with load_model(llama, out) as model, model.context(n_ctx=256) as context:
        assert np.isfinite(context.decode([1, 2])).all()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gemma4-31b --mtp", "no draft block"),
        ("pi05 --mtp", "no draft block"),
        ("qwen35-27b --layers 1", "2 kinds of layer"),
    ],
)
def test_a_form_that_does_not_exist_is_refused(tmp_path, words, cause):
    done = CliRunner().invoke(synth, [*words.split(), str(tmp_path / "model.gguf")])
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in done.stderr


def test_the_command_also_writes_policies(tmp_path):
    assert CliRunner().invoke(synth, ["pi05-tiny", str(tmp_path / "policy.gguf")]).exit_code == 0
    assert check_model(tmp_path / "policy.gguf").architecture == "pi05"
