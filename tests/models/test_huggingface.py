import json
from pathlib import Path

import numpy as np
import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.models import huggingface
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.quantize import Options, quantize_model


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my {model}"
    folder.mkdir()
    (folder / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    (folder / "model.safetensors").write_text("weights")
    return folder


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="needs the hf extra")


def refusal(folder, out=None):
    with pytest.raises(UserError) as caught:
        quantize_model(folder, out or folder.parent / "out.gguf")
    assert list(folder.parent.iterdir()) == [folder]
    assert "\n" not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize(
    ("source", "expected"),
    [("Qwen/Qwen2.5-0.5B", True), ("models/typo.gguf", False), ("/no/such", False), ("../up", False), ("typo", False)],
)
def test_only_owner_and_model_go_to_the_hub(source, expected):
    assert huggingface.is_hub_name(Path(source)) == expected


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot read config.json"),
        ("config.json", json.dumps({"quantization_config": {"quant_method": "fp8"}}), "already quantized"),
        ("hf_quant_config.json", "{}", "already quantized"),
        ("config.json", "[1]", "cannot read config.json"),
        ("model.safetensors", None, "has no weights"),
        ("model-00002-of-00003.safetensors", "weights", "has 1 of 3 shards"),
    ],
)
def test_bad_folders(folder, file, content, cause):
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).write_text(content)
    assert cause in refusal(folder)


def test_the_output_cannot_replace_the_weights(folder):
    assert "part of the input" in refusal(folder, folder / "model.safetensors")
    assert (folder / "model.safetensors").read_text() == "weights"


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setattr(huggingface, "find_spec", lambda name: None)
    assert "[hf]" in refusal(folder)


def test_the_converters_complaint_is_passed_on(folder, transformers):
    assert "Could not read complete metadata" in refusal(folder)


@pytest.fixture
def saved_model(folder, transformers):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(input=__file__, model_prefix=folder / "tokenizer", vocab_size=128)
    config = transformers.LlamaConfig(128, 64, 128, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model


def add_to_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def test_a_folder_goes_through_the_converter(folder, saved_model, read_values):
    out = folder.parent / "out.gguf"
    quantize_model(folder, out)
    assert set(folder.parent.iterdir()) == {folder, out}
    assert sum(tensor.type == "NVFP4" for tensor in check_model(out).tensors) == 8
    values = read_values(out)
    expected = saved_model.lm_head.weight.detach().numpy()
    assert (values["output.weight"] * values["output.scale"] - expected).std() < 0.09 * expected.std()


@pytest.mark.parametrize("producer", ["modelopt", "compressed-tensors"])
def test_an_nvfp4_checkpoint_keeps_its_values(folder, saved_model, read_values, rng, producer):
    import torch
    from safetensors.torch import save_file

    codes = rng.integers(0, 16, (128, 64), np.uint8)
    packed = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4)
    scales = torch.tensor(rng.uniform(1, 448, (128, 4))).to(torch.float8_e4m3fn)
    if producer == "modelopt":
        parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(2.0**-12)}
        settings = {"producer": {"name": producer}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": torch.tensor([2.0**12])}
        groups = {"group_0": {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}}
        settings = {"quant_method": producer, "format": "nvfp4-pack-quantized", "config_groups": groups}
        add_to_config(folder, quantization_config=settings)
    tensors = saved_model.state_dict()
    del tensors["model.layers.0.mlp.up_proj.weight"]
    tensors |= {f"model.layers.0.mlp.up_proj.{suffix}": part for suffix, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")

    out = folder.parent / "out.gguf"
    with pytest.raises(UserError, match="NVFP4 already"):
        quantize_model(folder, out, Options(mixed=True))
    quantize_model(folder, out)
    values = read_values(out)
    numbers = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    expected = numbers[codes] * scales.float().numpy().repeat(16, axis=1) * 2.0**-12
    np.testing.assert_array_equal(values["blk.0.ffn_up.weight"] * values["blk.0.ffn_up.scale"], expected)
    assert [tensor.name for tensor in check_model(out).tensors if tensor.type == "NVFP4"] == ["blk.0.ffn_up.weight"]


def test_a_copy_of_one_shard_is_not_taken_for_another(folder, saved_model):
    (folder / "model.safetensors").unlink()
    saved_model.save_pretrained(folder, max_shard_size="100KB")
    shards = sorted(folder.glob("*.safetensors"))
    shards[2].write_bytes(shards[1].read_bytes())
    assert shards[2].name in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert f"{shards[2].name} holds the same tensors as {shards[1].name}" in refusal(folder)


@pytest.fixture
def stand_in_converter(monkeypatch, float_gguf, folder):
    """The real converter takes seconds to start. This one knows no projector unless it is given one's bytes."""

    def install(projector_bytes):
        def convert(_folder, _origin, scratch, projector=False):
            if not projector:
                return float_gguf({"output.weight": np.ones((2, 64))}).rename(scratch / "model")
            if projector_bytes is None:
                raise UserError("Model X is not supported")
            (scratch / "tower").write_bytes(projector_bytes)
            return scratch / "tower"

        monkeypatch.setattr(huggingface, "convert", convert)
        add_to_config(folder, vision_config={"hidden_size": 64})

    return install


def test_a_tower_becomes_a_projector_file(folder, stand_in_converter, tmp_path, capsys):
    stand_in_converter(b"tower")
    quantize_model(folder, tmp_path / "out.gguf")
    assert (tmp_path / "mmproj-out.gguf").read_bytes() == b"tower"
    assert "--mmproj" in capsys.readouterr().err


def test_a_tower_that_cannot_be_converted_is_not_dropped_in_silence(folder, stand_in_converter, tmp_path, capsys):
    stand_in_converter(None)
    quantize_model(folder, tmp_path / "out.gguf")
    assert set(tmp_path.iterdir()) == {folder, tmp_path / "out.gguf"}
    assert "takes only text: Model X is not supported" in capsys.readouterr().err


def test_an_embedding_model_is_refused_for_its_graph(transformers, tmp_path):
    with pytest.raises(UserError) as caught:
        quantize_model(Path("sentence-transformers/all-MiniLM-L6-v2"), tmp_path / "out.gguf")
    if "fetching it from Hugging Face failed" in caught.value.message:
        pytest.skip(caught.value.message)
    assert "bert graph is not known to apply its .scale); use llama-quantize" in caught.value.message
