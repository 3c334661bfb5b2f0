"""The matchers on the mixes and the layers of published files."""

from dataclasses import replace
from functools import partial

import pytest

from ggml_flashrt.host.graph import H100, Gpu, empty_graph
from ggml_flashrt.host.probe import Probe
from kit.cases import CACHE_TYPES, F16, PUBLISHED, Case, tiny, with_cache
from kit.matchings import each_form, form, products_left, reasons, swallowed
from kit.recipes.attending import plain_attention
from kit.sketch import sketched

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


@pytest.mark.parametrize("types", [(F16, F16), *CACHE_TYPES.values()], ids=["f16", *CACHE_TYPES])
@pytest.mark.parametrize("name", ["qwen35-27b", "qwen35-35b", "gemma4-26b", "gemma4-31b", "nemotron-30b"])
def test_steps_and_drafts_leave_stock_no_node_of_a_layer(match, name, types):
    """But the clearing of the first Mamba-2 layer's history, which no window comes before."""
    case = with_cache(PUBLISHED[name], *types, n_rs_seq=3)
    for tokens, sequences in ((1, 1), (8, 8), (4, 1), (8, 2)):
        matching = match(case, tokens, sequences)
        assert [node.op for node in matching.left_to_stock()] == ["GET_ROWS", *["FILL"] * (name == "nemotron-30b")]
        assert swallowed(matching) == []


@pytest.mark.parametrize(("size", "most"), [(128, 32), (256, 16), (512, 8)])
@pytest.mark.parametrize("cells", [256, 3840])
def test_attention_takes_fewer_queries_the_wider_its_heads_and_the_longer_its_cache_is(host, size, most, cells):
    for queries in (most, most + 1):
        with (
            sketched(
                host.flashrt, partial(plain_attention, size=size, queries=queries, cells=cells), 0, cpu=True
            ) as sketch,
            empty_graph(Probe(host.probe)) as graph,
        ):
            for node in sketch.graph.nodes():
                graph.add(node)
            matching = graph.match()
        declines = queries > most and cells > 256
        assert ("b_attn" not in matching.counts()) == declines
        assert ("quicker with this many queries" in reasons(matching, "b_attn")) == declines


@each_form
@pytest.mark.parametrize(("name", "ffn"), [("qwen3-30b-q8", "moeffn"), ("gemma4-31b", "denseffn")])
def test_q8_0_and_geglu_leave_no_product_and_no_ffn(match, name, ffn, tokens):
    matching = match(PUBLISHED[name], tokens)
    assert products_left(matching) == []
    assert matching.counts()[form(ffn, tokens)] == PUBLISHED[name].preset.layers


@pytest.mark.parametrize("tokens", [16, 17, 129])
@pytest.mark.parametrize("gpu", [H100, Gpu(89, 128, 99 << 10)], ids=["sm_90", "sm_89"])
def test_dense_bf16_keeps_its_window_in_any_batch(match, gpu, tokens):
    assert form("lmhead", tokens) in match(PUBLISHED["qwen3-30b"], tokens, gpu=gpu).counts()


@pytest.mark.parametrize(("most", "taken"), [("", True), ("128", True), ("129", False)])
def test_a_switch_keeps_bf16_for_the_matmul_of_the_quantized_formats(match, monkeypatch, most, taken):
    """Off Hopper that matmul has no prefill by default, so a head that is kept from cuBLAS loses its window."""
    monkeypatch.setenv("FRT_BF16_MAX_TOKENS", most)
    assert ("p_lmhead" in match(PUBLISHED["qwen3-30b"], 129, gpu=Gpu(89, 128, 99 << 10)).counts()) == taken


@each_form
@pytest.mark.parametrize("size", [32, 96, 192])
def test_no_attention_window_takes_a_head_size_that_it_lacks(match, size, tokens):
    matching = match(Case(replace(tiny("llama", layers=1), head_width=size)), tokens, tokens if tokens < 129 else 1)
    assert not [window for window in matching.counts() if "attn" in window]
    assert "head" in reasons(matching, form("attn", tokens))
