import resource
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from ggml_flashrt.cli.models import quantize
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.quantize import quantize_model

QUERY = "blk.0.attn_q.weight"
EXPERTS = "blk.0.ffn_up_exps.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def matrix(rng):
    return rng.standard_normal((5, 128))


def types(path):
    return {tensor.name: tensor.type for tensor in check_model(path).tensors}


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_weights_times_scales_are_near_the_source(float_gguf, read_values, out, rng, matrix, kind):
    # Experts of several pieces each, whose sizes differ by more than block scales alone could span.
    experts = rng.standard_normal((3, 1100, 192)) * np.array([1e-3, 1, 1e3])[:, None, None]
    source = {"token_embd.weight": matrix, QUERY: matrix, EXPERTS: experts, "output.weight": matrix}
    quantize_model(float_gguf(source, kind=kind), out)
    values = read_values(out)
    assert [types(out)[name] for name in source] == ["Q8_0", "NVFP4", "NVFP4", "NVFP4"]
    np.testing.assert_allclose(values["token_embd.weight"], matrix, atol=0.03)
    for name in (QUERY, EXPERTS, "output.weight"):
        scales = values[name.replace(".weight", ".scale")]
        expected = source[name].reshape(len(scales), -1)
        errors = values[name].reshape(expected.shape) * scales[:, None] - expected
        assert np.all(np.linalg.norm(errors, axis=1) < 0.09 * np.linalg.norm(expected, axis=1))


def test_what_it_cannot_take_is_copied_and_listed(float_gguf, read_values, out, matrix):
    kept = {
        "blk.0.attn_norm.weight": (matrix[0], "not a weight matrix"),
        "blk.0.attn_k.weight": (matrix[:, :96], "rows of 96"),
        "blk.0.ffn_gate_inp.weight": (matrix, "a router"),
        "blk.0.attn_kv_b.weight": (matrix, "loads no .scale"),
        "blk.0.attn_v.weight": (matrix, "has a .scale of another form"),
        "blk.0.attn_v.scale": (np.ones(5), "not a weight matrix"),
        "blk.1.ssm_alpha.weight": (matrix, "recurrent state"),
    }
    source = float_gguf({QUERY: matrix} | {name: values for name, (values, _) in kept.items()}, "llama", "F16")
    result = CliRunner().invoke(quantize, [str(source), str(out)])
    assert result.exit_code == 0
    for name, (_, reason) in kept.items():
        assert types(out)[name] == types(source)[name]
        np.testing.assert_array_equal(read_values(out)[name], read_values(source)[name])
        assert any(reason in section and name in section for section in result.stdout.split("Kept"))


def test_an_architecture_that_ignores_dense_scales_gets_only_its_experts_quantized(float_gguf, out, matrix):
    quantize_model(float_gguf({QUERY: matrix, EXPERTS: np.stack([matrix, matrix])}, "deepseek2"), out)
    assert types(out) == {QUERY: "F32", EXPERTS: "NVFP4", "blk.0.ffn_up_exps.scale": "F32"}
    with pytest.raises(UserError, match=r"no tensor.*deepseek2 graph"):
        quantize_model(float_gguf({QUERY: matrix}, "deepseek2"), out)


def test_metadata_is_kept_and_shards_are_joined(float_gguf, read_values, out, matrix):
    def add_keys(writer):
        writer.add_chat_template("{{ 'ünï' }}")
        writer.add_uint64("wide", 2**40)
        writer.add_key_value("narrow", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT8)
        writer.add_key_value("not.utf8", b"\xff\xfe", gguf.GGUFValueType.STRING)
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)

    source = float_gguf({QUERY: matrix, "output_norm.weight": matrix[0]}, add_keys=add_keys, split_max_tensors=1)
    quantize_model(source, out)
    before, after = gguf.GGUFReader(source).fields, gguf.GGUFReader(out).fields
    for key in ("general.architecture", "tokenizer.chat_template", "wide", "narrow", "not.utf8"):
        assert list(map(bytes, after[key].parts)) == list(map(bytes, before[key].parts))
    assert not [key for key in after if key.startswith("split.")]
    assert after["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_NVFP4
    assert after["general.tensor_extra.name"].contents() == [QUERY]
    assert after["general.tensor_extra.prec_a4"].contents() == [False]
    np.testing.assert_allclose(read_values(out)["output_norm.weight"], matrix[0], rtol=1e-6)


def test_custom_alignment(float_gguf, out, matrix):
    quantize_model(float_gguf({QUERY: matrix}, add_keys=lambda writer: writer.add_custom_alignment(4096)), out)
    weight, scale = gguf.GGUFReader(out).tensors
    assert (weight.data_offset, scale.data_offset) == (4096, 8192)
    assert scale.data[0] == pytest.approx(np.abs(matrix).max() / (6 * 448))


def test_memory_does_not_grow_with_the_model(float_gguf, out, rng):
    layer = rng.standard_normal((256, 512))
    source = float_gguf({f"blk.{index}.attn_q.weight": layer for index in range(96)})
    tracemalloc.start()
    quantize_model(source, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 8


@pytest.mark.parametrize("name", [QUERY, "token_embd.weight", "blk.0.ffn_gate_inp.weight"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_weights_leave_the_old_output_alone(float_gguf, out, tmp_path, matrix, name, value):
    broken = np.ones((3000, 64))
    broken[-1, -1] = value
    source = float_gguf({"output.weight": matrix, name: broken}, kind="BF16")
    out.write_text("old")
    with pytest.raises(UserError, match=f"NaN or infinite values in {name}"):
        quantize_model(source, out)
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {source, out}


def test_quantized_input_is_refused(float_gguf, out, matrix):
    with pytest.raises(UserError, match=f"already quantized .{QUERY} is Q5_0"):
        quantize_model(float_gguf({QUERY: matrix}, kind="Q5_0"), out)


def test_q8_0_input_is_taken_with_a_warning(float_gguf, read_values, out, matrix):
    source = float_gguf({"token_embd.weight": matrix, QUERY: matrix}, kind="Q8_0")
    result = CliRunner().invoke(quantize, [str(source), str(out)])
    assert "rounded twice" in result.stderr
    values = read_values(out)
    np.testing.assert_array_equal(values["token_embd.weight"], read_values(source)["token_embd.weight"])
    assert 0.05 < (values[QUERY] * values["blk.0.attn_q.scale"] - matrix).std() < 0.09


def test_a_scale_of_the_source_goes_into_the_new_one(float_gguf, read_values, out, matrix):
    factors = np.array([3, -0.25])
    quantize_model(float_gguf({"blk.0.ffn_up_exps.scale": factors, EXPERTS: np.stack([matrix, matrix])}), out)
    values = read_values(out)
    assert types(out) == {EXPERTS: "NVFP4", "blk.0.ffn_up_exps.scale": "F32"}
    for expert, scale, factor in zip(values[EXPERTS], values["blk.0.ffn_up_exps.scale"], factors, strict=True):
        assert (expert * scale / factor - matrix).std() < 0.09


def test_no_name_of_the_input_can_be_the_output(float_gguf, out, matrix):
    source = float_gguf({QUERY: matrix, "output.weight": matrix}, split_max_tensors=1)
    out.symlink_to(source)
    for target in (*check_model(source).files, out):
        with pytest.raises(UserError, match="part of the input"):
            quantize_model(source, target)
    assert set(types(source).values()) == {"F32"}


def test_a_write_that_fails_midway_gives_one_line_and_no_file(float_gguf, out, tmp_path):
    source = float_gguf({QUERY: np.ones((1024, 512))})
    done = subprocess.run(
        [sys.executable, "-B", "-m", "ggml_flashrt", "quantize", source, out],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "no room to write" in done.stderr
    assert done.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == [source]
