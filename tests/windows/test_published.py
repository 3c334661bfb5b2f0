"""The matchers on the mixes and the layers of published files."""

from dataclasses import replace

import pytest

from ggml_flashrt.host.graph import H100, Gpu
from kit.cases import PUBLISHED, Case, tiny
from kit.matchings import each_form, form, products_left, reasons, swallowed

each_mix = pytest.mark.parametrize("case", PUBLISHED.values(), ids=PUBLISHED)


@each_mix
@pytest.mark.parametrize("gpu", [H100, Gpu(89, 128, 99 << 10)], ids=["sm_90", "sm_89"])
def test_windows_take_every_product_of_one_token(match, case, gpu):
    assert [node.name for node in match(case, 1, gpu=gpu).left_to_stock() if node.weight_bytes] == []


@each_mix
@each_form
def test_the_wide_windows_match_and_write_what_is_read(match, case, tokens):
    matching = match(case, tokens)
    assert {form(window, tokens) for window in case.windows} - set(case.excused) <= set(matching.counts())
    assert swallowed(matching) == []


@each_form
@pytest.mark.parametrize(("name", "ffn"), [("qwen3-30b-q8", "moeffn"), ("gemma4-31b", "denseffn")])
def test_q8_0_and_geglu_leave_no_product_and_no_ffn(match, name, ffn, tokens):
    matching = match(PUBLISHED[name], tokens)
    assert products_left(matching) == []
    assert matching.counts()[form(ffn, tokens)] == PUBLISHED[name].preset.layers


@pytest.mark.parametrize("tokens", [16, 17, 129])
def test_large_batches_leave_dense_bf16_to_cublas(match, tokens):
    assert ("cuBLAS" in reasons(match(PUBLISHED["qwen3-30b"], tokens), form("lmhead", tokens))) == (tokens > 16)


@each_form
@pytest.mark.parametrize("size", [32, 96, 256])
def test_no_attention_window_takes_a_head_size_that_it_lacks(match, size, tokens):
    matching = match(Case(replace(tiny("llama", layers=1), head_width=size)), tokens, tokens if tokens < 129 else 1)
    assert not [window for window in matching.counts() if "attn" in window]
    assert "head" in reasons(matching, form("attn", tokens))
