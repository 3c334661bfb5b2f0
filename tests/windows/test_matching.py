"""Which windows take real llama.cpp graphs."""

from dataclasses import replace

import pytest

from kit.cases import CACHES, FLINT, HEADS, MANY_EXPERTS, PLAIN, SHAPES, TENSORS, VALUES, Case, tiny
from kit.matchings import form, full_counts, products_left, reasons, swallowed

SIZES = (1, 2, 128, 129)
UNDECLINED = PLAIN | {name: case for name, case in (TENSORS | SHAPES | CACHES | VALUES).items() if not case.excused}
UNDECLINED["granitemoe"] = Case(tiny("granitemoe", vocab=2048))  # an odd vocabulary has a test of its own


@pytest.mark.parametrize("name", UNDECLINED)
def test_windows_take_every_product(match, name):
    case = UNDECLINED[name]
    for tokens, sequences in (*((size, 1) for size in SIZES), (2, 2), (9, 9), (135, 9)):
        matching = match(case, tokens, sequences)
        assert matching.counts() == full_counts(case.preset, tokens, sequences), (tokens, sequences)
        assert (products_left(matching), matching.declines, swallowed(matching)) == ([], [], [])


def test_flint_leaves_stock_only_the_choice_of_rows(match):
    left = [node.op for node in match(PLAIN["flint"], 1).left_to_stock()]
    assert left == ["GET_ROWS", "GET_ROWS", "GET_ROWS", "ADD"]


@pytest.mark.parametrize("tokens", SIZES)
def test_an_odd_vocabulary_keeps_the_head_only_from_prefill(match, tokens):
    case = SHAPES["odd-vocabulary"]
    matching = match(case, tokens)
    declines = tokens == 129
    assert matching.counts() == full_counts(case.preset, tokens, lmhead=int(not declines))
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
def test_a_q8_0_cache_is_left_to_stock(match, tokens, sequences):
    matching = match(CACHES["q8_0-kv"], tokens, sequences)
    # The host rotates Q before it forms K and V, which ends the window.
    counts = full_counts(FLINT, tokens, sequences, attn=0, matvec=1 + 2 * FLINT.layers)
    assert matching.counts() == counts | ({"x_qkrope": FLINT.layers} if tokens > 128 else {})
    assert (products_left(matching), swallowed(matching)) == ([], [])
    assert sum(node.op == "SET_ROWS" for node in matching.left_to_stock()) == 2 * FLINT.layers
    assert "not F16" in reasons(matching, form("attn", tokens))


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (8, 8), (129, 1)])
def test_without_flash_attention_the_transposed_store_is_left_to_stock(match, tokens, sequences):
    matching = match(CACHES["no-flash-attention"], tokens, sequences)
    assert matching.counts() == full_counts(FLINT, tokens, sequences, attn=0)
    assert (products_left(matching), swallowed(matching)) == ([], [])
    assert sum(node.op == "SET_ROWS" for node in matching.left_to_stock()) == FLINT.layers


@pytest.mark.parametrize(
    ("tokens", "sequences", "window"), [(128, 128, "b_attn"), (128, 64, None), (129, 129, None), (130, 65, "p_attn")]
)
def test_attention_takes_small_batches_of_single_queries_and_large_ones_of_many(match, tokens, sequences, window):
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
    monkeypatch.setenv("FRT_X_MOEFFN", "1")
    preset = MANY_EXPERTS[name].preset
    matching = match(MANY_EXPERTS[name], 129)
    assert matching.counts() == {
        "x_qkrope": 2 * preset.layers,
        "x_attn": preset.layers,
        "x_moeffn": preset.layers - preset.dense_layers,
    }
    assert swallowed(matching) == []
    assert "MUL_MAT_ID" not in {node.op for node in matching.left_to_stock()}
    fewer = match(Case(replace(preset, experts=128, tied_router_rows=1)), 129)
    assert "stock may split their rows" in reasons(fewer, "x_moeffn") and "x_moeffn" not in fewer.counts()
