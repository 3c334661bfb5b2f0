"""Synthetic and quantized models, run by llama.cpp itself."""

import ctypes
import os
import pydoc_data.topics
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.binding import load_model
from ggml_flashrt.host.builds import library_path
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.quantize import Options, quantize_model
from ggml_flashrt.models.selection import parse_override
from ggml_flashrt.models.synth import synthesize

FAMILIES = ["flint", "qwen3moe", "llama", "granitemoe"]
TEXT = pydoc_data.topics.topics["specialnames"][:6000]
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    *((family, {"biases": True, "scales": False}) for family in FAMILIES),
    *(("flint", {"layers": layers}) for layers in (1, 2, 3)),
    ("flint", {"router_bias": True, "tied_router_rows": 2, "experts": 12}),
    ("flint", {"width": 576, "expert_width": 576, "vocab": 1001, "head_type": "Q8_0"}),
    ("qwen3moe", {"expert_gain": 300}),
    ("llama", {"width": 2880, "layers": 1, "tied_head": True}),
    ("granitemoe", {"tied_head": False}),
]


@pytest.fixture
def variant(tmp_path):
    def write(family, **changes):
        synthesize(replace(PRESETS[f"{family}-tiny"], **changes), tmp_path / "model.gguf")
        return tmp_path / "model.gguf"

    return write


@pytest.fixture
def logits(llama):
    def compute(path):
        with load_model(llama, path) as model, model.context(n_ctx=256) as context:
            return context.decode(model.tokenize(TEXT)[:48]).copy()

    return compute


@pytest.fixture
def statistics(host, read_values, tmp_path):
    """What llama-imatrix sees of a model: for each weight, `.counts` of tokens and `.in_sum2` of its inputs."""

    def collect(path, text, *options):
        prompt, out = tmp_path / "prompt.txt", tmp_path / "imatrix.gguf"
        prompt.write_text(text)
        command = [host.stock / "llama-imatrix", "-m", path, "-f", prompt, "-o", out, "-c", "512", "--chunks", "2"]
        subprocess.run([*command, *options], env=os.environ | library_path(host.stock), check=True)
        return read_values(out)

    return collect


@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=str)
def test_logits_are_finite_and_follow_the_text(variant, logits, family, changes):
    rows = logits(variant(family, **changes))
    assert np.isfinite(rows).all()
    assert 1 < rows.std() < 3
    assert len(set(rows.argmax(axis=1))) > 20


@pytest.mark.parametrize("family", ["flint", "qwen3moe", "granitemoe"])
def test_routing_is_near_uniform(tiny_model, statistics, rng, family):
    random_words = "".join(rng.choice(list("etaoinsrhldcu  "), 4000))
    seen = statistics(tiny_model(family), random_words)
    layers = [counts for name, counts in seen.items() if name.endswith("ffn_up_exps.weight.counts")]
    assert len(layers) == 3
    for counts in layers:
        assert counts.mean() / 2 < counts.min() < counts.max() < counts.mean() * 2


def test_expert_gain_raises_activations_past_half_precision(variant, statistics):
    seen = statistics(variant("granitemoe", expert_gain=500), TEXT)
    down = "blk.0.ffn_down_exps.weight"
    assert np.sqrt(seen[f"{down}.in_sum2"].mean(axis=1).sum() / seen[f"{down}.counts"].sum()) > 65_504


def test_every_token_prints_as_utf8_and_text_comes_back(llama, variant):
    with load_model(llama, variant("llama", width=64, layers=1, vocab=150_144)) as model:
        vocab, room = llama.llama_model_get_vocab(model.handle), ctypes.create_string_buffer(64)
        pieces = []
        for token in range(model.n_vocab):
            length = llama.llama_token_to_piece(vocab, token, room, len(room), 0, True)
            pieces.append(room.raw[:length].decode())
        assert all(pieces)
        sentence = "The quick brown fox, having counted 42 reasons, jumps over the lazy dog.\n"
        tokens = model.tokenize(sentence)
        assert "".join(pieces[token] for token in tokens) == "<s> " + sentence
        assert len(tokens) < len(sentence) / 2
        assert "".join(pieces[token] for token in model.tokenize("é")) == "<s> <0xC3><0xA9>"


@pytest.fixture
def float_model(float_gguf, read_values, rng, tmp_path):
    """A tiny preset as an F16 file, with no NVFP4 scales."""

    def write(name, replaced=(), **changes):
        preset = replace(ALL_PRESETS[f"{name}-tiny"], scales=False, mix=(), **changes)
        synthesize(preset, tmp_path / "model.gguf")

        def add_keys(writer):
            for key, field in gguf.GGUFReader(tmp_path / "model.gguf").fields.items():
                if key.startswith((f"{preset.family}.", "tokenizer.")):
                    writer.add_key_value(key, field.contents(), *field.types)

        weights = read_values(tmp_path / "model.gguf")
        for tensor in check_model(tmp_path / "model.gguf").tensors:
            if tensor.type == "NVFP4":  # the noise takes it off the grid
                weights[tensor.name] *= 1 + 0.2 * rng.standard_normal(tensor.shape[::-1], np.float32)
        return float_gguf(weights | dict(replaced), preset.family, "F16", add_keys)

    return write


@pytest.fixture
def distance(logits, tmp_path):
    """Quantize a model. Return the relative error of its logits."""

    def measure(source, **options):
        quantize_model(source, tmp_path / "quantized.gguf", Options(**options))
        expected = logits(source)
        return (logits(tmp_path / "quantized.gguf") - expected).std() / expected.std()

    return measure


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(pydoc_data.topics.topics["types"][:8000])
    return tmp_path / "text.txt"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_follows_its_source(float_model, distance, family):
    assert 0.01 < distance(float_model(family, biases=True)) < 0.25


@pytest.mark.parametrize("name", ["qwen35-35b", "gemma4-26b", "nemotron-30b", "gpt-oss-20b"])
def test_published_families_are_quantized_whole(float_model, distance, tmp_path, name):
    source = float_model(name, experts=8, draft_block=name == "qwen35-35b")
    assert 0.01 < distance(source) < 0.25
    tensors = check_model(tmp_path / "quantized.gguf").tensors
    assert sum(tensor.nbytes for tensor in tensors if tensor.type == "F16") < 0.02 * source.stat().st_size
    assert distance(source, overrides=(parse_override(r"^blk\.[0-2]\.=nvfp4"),)) < 0.3


def test_a_text_brings_the_model_nearer_to_its_source(float_model, distance, text, tmp_path):
    source = float_model("llama", width=256, ffn_width=256)
    learned = distance(source, text=text, chunks=4, save_imatrix=tmp_path / "saved.gguf")
    assert learned < 0.9 * distance(source)
    assert distance(source, imatrix=tmp_path / "saved.gguf") == learned


def test_our_sums_are_llama_imatrixs(float_model, statistics, read_values, text, tmp_path):
    source, saved = float_model("granitemoe", width=128, layers=2), tmp_path / "saved.gguf"
    quantize_model(source, tmp_path / "out.gguf", Options(text=text, chunks=2, save_imatrix=saved))
    ours, theirs = read_values(saved), statistics(source, text.read_text())
    names = [name for name in theirs if not name.endswith(".stats")]
    assert len(names) == 2 * 8 * 3
    for name in names:
        assert np.linalg.norm(ours[name] - theirs[name]) <= 0.02 * np.linalg.norm(theirs[name]), name
    for name in ("blk.1.attn_q.weight", "blk.1.ffn_up_exps.weight"):
        np.testing.assert_allclose(ours[f"{name}.in_cross"].diagonal(), ours[f"{name}.in_sum2"].sum(axis=0), rtol=1e-3)
    # Each program reads the other's file.
    quantize_model(source, tmp_path / "out.gguf", Options(imatrix=tmp_path / "imatrix.gguf"))
    merged = statistics(source, text.read_text(), "--in-file", saved)
    assert merged["blk.0.attn_q.weight.counts"] == 4 * 512


def test_a_short_text_and_a_model_that_overflows_leave_no_file(float_model, text, tmp_path):
    source = float_model("llama", {"blk.0.ffn_norm.weight": np.full(64, 1e30)}, width=64, layers=1)
    before = set(tmp_path.iterdir())
    options = Options(text=text, save_imatrix=tmp_path / "saved.gguf")
    with pytest.raises(UserError, match=r"NaN or infinite values at the input of blk\.0\.ffn_"):
        quantize_model(source, tmp_path / "out.gguf", options)
    text.write_text("Too few words.")
    with pytest.raises(UserError, match=r"only \d+ tokens; give 512"):
        quantize_model(source, tmp_path / "out.gguf", options)
    assert set(tmp_path.iterdir()) == before
