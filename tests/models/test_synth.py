import hashlib
from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from ggml_flashrt.cli.models import synth
from ggml_flashrt.errors import UserError
from ggml_flashrt.layout import PROJECT
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.layout import model_tensors, model_weights
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize

FLINT = PRESETS["flint-tiny"]


@pytest.fixture
def written(tmp_path):
    def write(preset):
        synthesize(preset, tmp_path / "model.gguf")
        return tmp_path / "model.gguf"

    return write


def test_flint_has_the_real_files_size_and_types():
    assert round(PRESETS["flint"].file_bytes / 1e9, 2) == 22.86
    types = Counter(tensor.type for tensor in model_tensors(PRESETS["flint"]))
    assert (types["NVFP4"], types["BF16"]) == (485, 1 + 47)


@pytest.mark.parametrize(
    ("name", "billions"), [("flint", 39.8), ("qwen3moe", 30.5), ("llama", 8.0), ("granitemoe", 1.3)]
)
def test_parameter_counts_are_the_real_models(name, billions):
    assert round(sum(np.prod(weight.shape) for weight in model_weights(PRESETS[name])) / 1e9, 1) == billions


@pytest.mark.parametrize("name", [name for name in PRESETS if name.endswith("-tiny")])
def test_a_released_tiny_preset_has_the_bytes_of_its_golden(tiny_model, name):
    golden = (PROJECT / f"qualification/goldens/{name}.nvidia-h100-80gb-hbm3.yaml").read_text()
    assert hashlib.sha256(tiny_model(name).read_bytes()).hexdigest() in golden


def test_flint_layer_pattern(written):
    small = replace(FLINT, layers=49, width=64, heads=2, experts=8)
    fields = gguf.GGUFReader(written(small)).fields
    windowed = fields["flint.attention.sliding_window_pattern"].contents()
    assert [layer for layer in range(49) if not windowed[layer]] == [0, *range(1, 46, 4), 48]
    assert fields["flint.attention.rope_pattern"].contents() == windowed


@pytest.mark.parametrize("scales", [True, False])
def test_weights_have_their_intended_size(written, read_values, scales):
    preset = replace(FLINT, scales=scales)
    path = written(preset)
    values = read_values(path)
    assert path.stat().st_size == pytest.approx(preset.file_bytes, rel=0.01)
    assert any(name.endswith(".scale") for name in values) == scales
    for weight in model_weights(preset):
        if weight.role != "bias":
            scale = values.get(weight.scale_tensor().name, np.ones(1)).mean()
            assert np.sqrt(np.mean(values[weight.name] ** 2)) * scale == pytest.approx(weight.rms, rel=0.25), weight


def test_nothing_is_so_regular_that_a_wrong_kernel_would_pass(written, read_values):
    path = written(FLINT)
    values = read_values(path)
    scales = values["blk.2.ffn_up_exps.scale"]
    assert len(set(scales)) == FLINT.experts
    assert not np.any(np.frexp(scales)[0] == 0.5)
    assert values["blk.0.attn_norm.weight"].std() > 0.1
    assert len(np.unique(values["output.weight"], axis=0)) == FLINT.vocab
    head = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "output.weight")
    scale_bytes = set(head.data.reshape(-1, 36)[:, :4].flat)
    assert len(scale_bytes) > 12
    assert max(scale_bytes) < 0x7F


def test_tied_router_rows(written, read_values):
    router = read_values(written(replace(FLINT, tied_router_rows=4)))["blk.2.ffn_gate_inp.weight"]
    assert len(np.unique(router, axis=0)) == FLINT.experts // 4


def test_expert_gain_moves_only_the_routed_scales(written, read_values):
    plain = {name: values.copy() for name, values in read_values(written(FLINT)).items()}
    loud = read_values(written(replace(FLINT, expert_gain=300)))
    for name, factor in {"gate_exps": 300, "up_exps": 300, "down_exps": 300**-2, "up_shexp": 1}.items():
        np.testing.assert_allclose(loud[f"blk.2.ffn_{name}.scale"], plain[f"blk.2.ffn_{name}.scale"] * factor, 1e-6)


@pytest.mark.parametrize(
    ("preset", "cause"),
    [
        (replace(FLINT, width=500), "multiple of 64"),
        (replace(FLINT, vocab=100), "vocabulary of at least"),
        (replace(FLINT, experts=4), "6 of 4 experts"),
        (replace(FLINT, tied_head=True), "tied head"),
        (replace(PRESETS["qwen3moe-tiny"], router_bias=True), "router bias"),
    ],
)
def test_a_preset_that_would_not_load_is_refused(written, tmp_path, preset, cause):
    with pytest.raises(UserError, match=cause):
        written(preset)
    assert not list(tmp_path.iterdir())


def test_a_model_larger_than_the_disk_is_refused_at_once(written, tmp_path):
    with pytest.raises(UserError, match=r"no room.*MB are free"):
        written(replace(FLINT, experts=2**31))
    assert not list(tmp_path.iterdir())


def test_command_takes_layers_and_seed(tmp_path):
    def run(seed):
        out = tmp_path / "model.gguf"
        assert CliRunner().invoke(synth, ["llama-tiny", str(out), "--layers", "1", "--seed", seed]).exit_code == 0
        assert {t.name.split(".")[1] for t in check_model(out).tensors if t.name.startswith("blk.")} == {"0"}
        return out.read_bytes()

    assert run("1") == run("1") != run("2")
