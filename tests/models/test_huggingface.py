import json
from pathlib import Path

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.models import huggingface
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.quantize import quantize_model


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
        ("model.safetensors", None, "has no weights"),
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


def test_a_folder_goes_through_the_converter(folder, transformers, read_values):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(input=__file__, model_prefix=folder / "tokenizer", vocab_size=128)
    config = transformers.LlamaConfig(128, 64, 128, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    out = folder.parent / "out.gguf"
    quantize_model(folder, out)
    assert set(folder.parent.iterdir()) == {folder, out}
    assert sum(tensor.type == "NVFP4" for tensor in check_model(out).tensors) == 8
    values = read_values(out)
    expected = model.lm_head.weight.detach().numpy()
    assert (values["output.weight"] * values["output.scale"] - expected).std() < 0.09 * expected.std()
