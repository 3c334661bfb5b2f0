"""The few layers of a model that the self-check runs."""

from dataclasses import replace

import numpy as np
import pytest

from ggml_flashrt.doctor.cards import find_card
from ggml_flashrt.host.binding import load_model
from ggml_flashrt.host.graph import H100
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.matching import match_batches
from ggml_flashrt.models import sample as samples
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.layout import Rule
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.sample import Sample, shapes_digest
from ggml_flashrt.models.synth import synthesize

DEEP = {
    name.removesuffix("-tiny"): replace(preset, layers=16, vocab=preset.vocab + 8192, experts=min(preset.experts, 8))
    for name, preset in ALL_PRESETS.items()
    if name.endswith("-tiny")
}
DEEP["with a draft block"] = replace(DEEP["qwen35-35b"], draft_block=True)
# Only the last two layers have Q5_K.
DEEP["a late format"] = replace(DEEP["llama"], mix=(Rule("ffn_up", "NVFP4", "first 7/8"), Rule("ffn_up", "Q5_K")))


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A function from a preset to its model and its sample, whose tiny layers count as large enough."""
    monkeypatch.setattr(samples, "LEAST_BYTES", 0)

    def write(preset):
        synthesize(preset, tmp_path / "whole.gguf")
        sample = Sample(whole := check_model(tmp_path / "whole.gguf"))
        sample.write(tmp_path / "sample.gguf")
        return whole, sample, check_model(tmp_path / "sample.gguf")

    return write


def reached(host, model, gpu, cache):
    """Each window, with the formats of its weights, and for attention its heads and its cache."""
    return {
        (
            match.window,
            matching.nodes[index].weight_type,
            match.plan.get("head_size"),
            match.plan.get("k", {}).get("type"),
        )
        for matching in match_batches(host, model.files[0], gpu, [(1, 1), (9, 9), (135, 1)], cache)
        for match in matching.matches
        for index in match.span
    }


@pytest.mark.parametrize("name", DEEP)
def test_a_sample_reaches_every_window_of_its_model_in_each_format(host, written, name):
    whole, sample, part = written(DEEP[name])
    assert len(sample.layers) <= 8 and sample.lacking() == []
    assert sample.nbytes == sum(tensor.nbytes for tensor in part.tensors) < 0.6 * whole.file_bytes
    for gpu, cache in ((H100, KvCache()), (find_card("RTX 5090").gpu, KvCache("q8_0", "q4_0"))):
        assert reached(host, part, gpu, cache) >= reached(host, whole, gpu, cache) != set()


def test_a_sample_has_its_models_values_and_runs(llama, written):
    whole, sample, part = written(DEEP["a late format"])
    ours, theirs = ({tensor.name: tensor for tensor in model.tensors} for model in (part, whole))
    assert sample.layers == [0, 14, 1, 2]
    assert np.array_equal(ours["blk.1.ffn_up.weight"].read(), theirs["blk.14.ffn_up.weight"].read())
    head = ours["output.weight"]
    assert head.shape[1] == 2560 and np.array_equal(head.read(), theirs["output.weight"].read()[: head.nbytes])
    with load_model(llama, part.files[0]) as model, model.context(n_ctx=256, n_threads=1) as context:
        logits = context.decode(model.tokenize("some text"))
        assert np.isfinite(logits).all() and logits.std() > 0.1


def test_a_sample_grows_to_its_least_size_and_says_what_had_no_room(written, monkeypatch):
    monkeypatch.setattr(samples, "LEAST_BYTES", 1 << 30)
    assert sorted(written(DEEP["a late format"])[1].layers) == list(range(16))
    monkeypatch.setattr(samples, "MOST_BYTES", 1)
    sample = written(DEEP["a late format"])[1]
    assert (sample.layers, sample.lacking()) == ([0], ["ffn_up.weight Q5_K"])


def test_only_shapes_formats_and_settings_tell_models_apart(written):
    def digest(**changes):
        return shapes_digest(written(replace(ALL_PRESETS["qwen3moe-tiny"], **changes))[0])

    assert digest() == digest(seed=1)
    assert len({digest(), digest(head_type="Q8_0"), digest(expert_width=128), digest(experts_used=4)}) == 4
