"""The types that `quantize` gives by default, with `--mixed` and with `--tensor-type`."""

import numpy as np
import pytest
from click.testing import CliRunner

from ggml_flashrt.cli.models import quantize
from ggml_flashrt.models.host_quantizer import HOST_TYPES
from ggml_flashrt.models.inspect import check_model


@pytest.fixture
def matrix(rng):
    return rng.standard_normal((4, 256))


@pytest.fixture
def convert(float_gguf, matrix, tmp_path):
    """Run the command on weights with these names. Return its result, and the type of each weight."""

    def run(names, *options, values=matrix, **source):
        tensors = {f"{name}.weight": np.stack([values] * 2) if "_exps" in name else values for name in names}
        out = tmp_path / "out.gguf"
        result = CliRunner().invoke(quantize, [str(float_gguf(tensors, **source)), str(out), *options])
        written = check_model(out).tensors if out.exists() else ()
        return result, {t.name.removesuffix(".weight"): t.type for t in written if t.name.endswith(".weight")}

    return run


def test_recurrent_and_draft_tensors(convert):
    def add_keys(writer):
        writer.add_block_count(4)
        writer.add_nextn_predict_layers(1)

    expected = {
        **dict.fromkeys(["blk.0.attn_qkv", "blk.0.attn_gate", "blk.0.ssm_out", "blk.1.attn_qkv_gate"], "Q8_0"),
        **dict.fromkeys(["blk.0.ssm_alpha", "blk.0.ssm_conv1d", "blk.1.ssm_beta_alpha", "blk.1.ssm_norm"], "F32"),
        **dict.fromkeys(["blk.0.ffn_up", "blk.2.attn_qkv", "blk.2.attn_gate"], "NVFP4"),
        **dict.fromkeys(["blk.3.attn_q", "blk.3.ffn_up_exps", "blk.3.nextn.eh_proj"], "Q8_0"),
        "blk.3.ffn_gate_inp": "F32",
    }
    assert convert(expected, architecture="qwen35", add_keys=add_keys)[1] == expected


def test_the_mixed_recipe(convert):
    expected = {
        **dict.fromkeys(["blk.0.ffn_up", "blk.3.ffn_down", "output", "blk.1.attn_k", "blk.1.attn_v"], "Q8_0"),
        **dict.fromkeys(["blk.1.attn_q", "blk.2.attn_output", "blk.2.ffn_up_shexp"], "Q8_0"),
        **dict.fromkeys(["blk.1.attn_output", "blk.1.ffn_up", "blk.2.ffn_up_exps", "blk.3.ffn_up_exps"], "NVFP4"),
    }
    assert convert(expected, "--mixed")[1] == expected


def test_the_first_pattern_that_matches_counts(convert):
    expected = {
        "blk.0.attn_v": "BF16",
        "blk.1.attn_v": "NVFP4",
        "blk.1.ffn_gate": "F16",
        "blk.1.ffn_gate_inp": "F32",
        "blk.1.ffn_up": "F32",
        "output": "Q8_0",
    }
    patterns = [r"\.0\.attn_(k|v)=bf16", "ATTN_V=nvfp4", "ffn_gate=F16", "ffn_up=f32"]
    assert convert(expected, "--mixed", *(f"--tensor-type={pattern}" for pattern in patterns))[1] == expected


def test_a_tensor_that_cannot_take_the_type_is_listed(convert):
    result, types = convert(["token_embd", "output"], "--tensor-type", ".=nvfp4")
    assert types == {"token_embd": "Q8_0", "output": "NVFP4"}
    assert "not NVFP4 as asked: llama.cpp loads no .scale for it):\n  Q8_0  token_embd" in result.stdout


def test_ggmls_types_hold_the_values(host, convert, read_values, matrix, tmp_path):
    expected = {f"blk.{layer}.attn_q": kind for layer, kind in enumerate(HOST_TYPES)} | {"output": "NVFP4"}
    assert convert(expected, *(f"--tensor-type={name}={kind}" for name, kind in expected.items()))[1] == expected
    values = read_values(tmp_path / "out.gguf")
    errors = {kind: (values[f"blk.{layer}.attn_q.weight"] - matrix).std() for layer, kind in enumerate(HOST_TYPES)}
    assert errors["Q6_K"] < errors["Q5_K"] < errors["Q4_K"] < 0.08
    assert max(errors.values()) < 0.35


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("attn_v", "not PATTERN=TYPE"),
        ("=q8_0", "not PATTERN=TYPE"),
        ("attn_v=q9", "not PATTERN=TYPE"),
        ("attn_(v=q8_0", "not a regular expression"),
        ("attn_w=q8_0", "matches no tensor"),
        ("attn_v=q4_k", "rows of 192 are not a multiple of 256"),
        ("attn_v=f16", "beyond the range of F16"),
        (".=q8_0", "no tensor of"),
    ],
)
def test_bad_patterns(convert, pattern, cause):
    result, types = convert(["blk.0.attn_v", "output"], "--tensor-type", pattern, values=np.full((2, 192), 1e5))
    assert (result.exit_code, types, result.stderr.count("\n")) == (2, {}, 1)
    assert cause in result.stderr
