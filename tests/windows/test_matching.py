"""Which windows take real llama.cpp graphs."""

from collections import Counter
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from kit.cases import (
    CACHE_TYPES,
    CACHES,
    FLINT,
    HEADS,
    MANY_EXPERTS,
    PLAIN,
    SHAPES,
    TENSORS,
    VALUES,
    Case,
    tiny,
    with_cache,
)
from kit.matchings import form, full_counts, products_left, programs, reasons, swallowed, wide_counts

SIZES = (1, 2, 128, 129)
UNDECLINED = PLAIN | {name: case for name, case in (TENSORS | SHAPES | CACHES | VALUES).items() if not case.excused}
UNDECLINED["granitemoe"] = Case(tiny("granitemoe", vocab=2048))  # an odd vocabulary has a test of its own


@pytest.mark.parametrize("name", UNDECLINED)
def test_windows_take_every_product(match, name):
    case = UNDECLINED[name]
    for tokens, sequences in (*((size, 1) for size in SIZES), (2, 2), (9, 9), (16, 1), (12, 3), (135, 9)):
        matching = match(case, tokens, sequences)
        assert matching.counts() == full_counts(case.preset, tokens, sequences), (tokens, sequences)
        assert (products_left(matching), swallowed(matching)) == ([], [])
        assert not matching.declines


def test_flint_leaves_stock_only_the_embedding(match):
    matching = match(PLAIN["flint"], 1)
    assert [node.name for node in matching.left_to_stock()] == ["embd"]
    assert programs(matching) == {"GET_ROWS GET_ROWS ADD": 1}


@pytest.mark.parametrize("tokens", SIZES)
def test_an_odd_vocabulary_keeps_the_head_only_from_prefill(match, tokens):
    case = SHAPES["odd-vocabulary"]
    matching = match(case, tokens)
    declines = tokens == 129
    assert matching.counts() == full_counts(case.preset, tokens, lmhead=int(not declines), rows=1 + declines)
    assert len(products_left(matching)) == declines
    assert ("rows in fours" in reasons(matching, "p_lmhead")) == declines


@pytest.mark.parametrize("tokens", SIZES)
def test_with_40_experts_the_exact_router_is_left_to_stock(match, tokens):
    case = SHAPES["40-experts"]
    matching = match(case, tokens)
    layers = case.preset.layers  # `qkv` then takes the norm and the logits
    changes = {"router": 0, "qkv": 2 * layers} if tokens == 1 else {}
    assert matching.counts() == full_counts(case.preset, tokens, **changes)
    assert products_left(matching) == []
    assert ("stock does not fuse this top-k" in reasons(matching, "moeffn")) == (tokens == 1)


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (8, 8), (129, 1)])
@pytest.mark.parametrize("name", CACHE_TYPES)
def test_another_cache_type_leaves_stock_only_prefill_attention(match, name, tokens, sequences):
    matching, layers = match(with_cache(PLAIN["flint"], *CACHE_TYPES[name]), tokens, sequences), FLINT.layers
    rotations = layers * (name != "bf16")  # of attention's output; those before it are in `qkrope`
    assert matching.counts() == full_counts(FLINT, tokens, sequences, attn=layers * (tokens < 129), rows=1 + rotations)
    assert programs(matching)["MUL_MAT"] == rotations
    assert [node.op for node in matching.left_to_stock()] == ["GET_ROWS", *["FLASH_ATTN_EXT"] * layers * (tokens > 128)]
    assert ("not F16" in reasons(matching, form("attn", tokens))) == (tokens > 128)
    assert swallowed(matching) == []


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (8, 8), (129, 1)])
def test_a_cache_type_with_no_kernel_leaves_stock_its_store_and_attention(match, tokens, sequences):
    matching = match(with_cache(PLAIN["flint"], Type.Q5_1, Type.Q5_1), tokens, sequences)
    left = Counter(node.op for node in matching.left_to_stock())
    assert left == {"GET_ROWS": 1, "SET_ROWS": 2 * FLINT.layers, "FLASH_ATTN_EXT": FLINT.layers}
    assert "not F16, BF16, Q8_0 or Q4_0" in reasons(matching, form("attn", tokens))
    assert swallowed(matching) == []


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (8, 8), (129, 1)])
def test_without_flash_attention_the_transposed_store_is_left_to_stock(match, tokens, sequences):
    matching = match(CACHES["no-flash-attention"], tokens, sequences)
    copies = programs(matching)["CONT"]  # of attention's output, where a program can read it as rows
    assert matching.counts() == full_counts(FLINT, tokens, sequences, attn=0, rows=1 + copies)
    assert (products_left(matching), swallowed(matching)) == ([], [])
    assert sum(node.op == "SET_ROWS" for node in matching.left_to_stock()) == FLINT.layers


@pytest.mark.parametrize(
    ("tokens", "sequences", "window"),
    [(128, 128, "b_attn"), (128, 64, "b_attn"), (128, 1, "b_attn"), (129, 129, None), (130, 65, "p_attn")],
)
def test_attention_takes_small_batches_of_few_queries_and_large_ones_of_many(match, tokens, sequences, window):
    counts = match(PLAIN["llama"], tokens, sequences).counts()
    assert [name for name in counts if name.endswith("attn")] == [window] * bool(window)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("unified", [False, True])
def test_one_tokens_attention_also_finishes_the_heads(match, name, unified):
    case = replace(HEADS[name], context={"kv_unified": unified})
    joining = [each.window for each in match(case, 1).matches if each.joins_attention]
    assert joining == ["qkv", "qkrope"] * case.preset.layers


@pytest.mark.parametrize("name", MANY_EXPERTS)
def test_exact_prefill_takes_routed_experts_only_where_stock_sums_their_rows_whole(match, monkeypatch, name):
    monkeypatch.setenv("GGML_FLASHRT_NO_BATCHED", "1")
    preset = MANY_EXPERTS[name].preset
    matching = match(MANY_EXPERTS[name], 129)
    assert wide_counts(matching) == {
        "x_qkrope": 2 * preset.layers,
        "x_attn": preset.layers,
        "x_moeffn": preset.layers - preset.dense_layers,
    }
    assert swallowed(matching) == []
    assert "MUL_MAT_ID" not in {node.op for node in matching.left_to_stock()}
    fewer = match(Case(replace(preset, experts=128, tied_router_rows=1)), 129)
    assert "stock may split their rows" in reasons(fewer, "x_moeffn") and "x_moeffn" not in fewer.counts()
