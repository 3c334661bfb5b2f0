"""Which products the FP8 windows take."""

import json
from dataclasses import replace

import pytest

from ggml_flashrt.calibration.store import overlay_fields
from ggml_flashrt.host.graph import H100
from ggml_flashrt.models.inspect import check_model
from kit.cases import LLAMA, PLAIN
from kit.matchings import full_counts, products_left, swallowed

LAYERS = LLAMA.layers


@pytest.fixture
def match_with(record, model_file, tmp_path, monkeypatch):
    """A function that matches with every product of the blocks calibrated. `scales` change some of their inputs'."""

    def match_batch(tokens, kept=(), scales=None, gpu=H100):
        tensors = check_model(model_file(LLAMA)).tensors
        ones = {tensor.name: 1.0 for tensor in tensors if tensor.name.startswith("blk.") and tensor.type == "NVFP4"}
        fields = overlay_fields(ones | (scales or {}), ones, dict.fromkeys(ones, "0")) | {"kept_in_16_bits": kept}
        (tmp_path / "scales.json").write_text(json.dumps(fields))
        with record(PLAIN["llama"], tokens) as graph:
            monkeypatch.setenv("FRT_FP8", str(tmp_path / "scales.json"))
            return graph.match(gpu)

    return match_batch


def products(matching, prefix):
    spans = {match.span for match in matching.matches if match.window.startswith(prefix)}
    return sum(matching.nodes[index].nvfp4 for span in spans for index in span)


def test_the_wide_windows_take_all_but_the_head(match_with):
    others = ("p_attn", "p_lmhead")
    in_16_bits = full_counts(LLAMA, 129)
    expected = {name if name in others else name.replace("p_", "f_"): count for name, count in in_16_bits.items()}
    assert match_with(129).counts() == expected


@pytest.mark.parametrize("role", ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"])
def test_a_kept_product_and_no_other_stays_in_16_bits(match_with, role):
    matching = match_with(129, kept=[f"blk.1.{role}.weight"])
    assert (products(matching, "f_"), products(matching, "p_")) == (7 * LAYERS - 1, 2)
    assert (products_left(matching), swallowed(matching)) == ([], [])


def test_products_of_one_input_with_two_scales_are_staged_apart(match_with):
    matching = match_with(129, scales={"blk.1.attn_k.weight": 2.0, "blk.1.ffn_up.weight": 2.0})
    counts = matching.counts()
    assert (counts["f_qkv"], counts["f_denseffn"], products(matching, "f_")) == (LAYERS - 1, LAYERS - 1, 7 * LAYERS)


def test_only_prefill_on_hopper_runs_in_fp8(match_with):
    assert match_with(128).counts() == full_counts(LLAMA, 128)
    assert match_with(1).counts() == full_counts(LLAMA, 1)
    assert products(match_with(129, gpu=replace(H100, compute_capability=89)), "f_") == 0
