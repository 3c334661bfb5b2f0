"""Synthetic and quantized models, run by llama.cpp itself."""

import ctypes
import os
import pydoc_data.topics
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggml_flashrt.host.binding import load_model
from ggml_flashrt.host.builds import library_path
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.quantize import quantize_model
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

    def collect(path, text):
        prompt, out = tmp_path / "prompt.txt", tmp_path / "imatrix.gguf"
        prompt.write_text(text)
        command = [host.stock / "llama-imatrix", "-m", path, "-f", prompt, "-o", out, "-c", "512", "--chunks", "2"]
        subprocess.run(command, env=os.environ | library_path(host.stock), check=True)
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


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_follows_its_source(variant, float_gguf, read_values, logits, rng, tmp_path, family):
    synthetic = variant(family, scales=False, biases=True)

    def add_keys(writer):
        for key, field in gguf.GGUFReader(synthetic).fields.items():
            if key.startswith((f"{family}.", "tokenizer.")):
                writer.add_key_value(key, field.contents(), *field.types)

    # The noise takes the weights off the NVFP4 grid.
    weights = {name: values * rng.normal(1, 0.2, values.shape) for name, values in read_values(synthetic).items()}
    source = float_gguf(weights, family, "F16", add_keys)
    quantize_model(source, tmp_path / "quantized.gguf")
    expected = logits(source)
    assert 0.01 < (logits(tmp_path / "quantized.gguf") - expected).std() / expected.std() < 0.25
