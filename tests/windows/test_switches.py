"""The switches that turn windows off."""

from itertools import product
from unittest.mock import ANY

import pytest

from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.rig import DISABLE_ALL
from kit.cases import FLINT, MANY_EXPERTS, PLAIN, PUBLISHED
from kit.matchings import form, full_counts, products_left, reasons, swallowed

BATCHES = [(1, 1), (8, 8), (129, 1)]
LAYERS = FLINT.layers
MOE_LAYERS = LAYERS - FLINT.dense_layers
# The other counts that change when a window is off, but for that of the row programs.
SWITCHED = {
    "router": {},
    "attn": {},
    "matvec": {},
    "qkrope": {"matvec": 1 + 2 * LAYERS},  # Q's own nodes then stand between the projections
    "qkv": {"qkrope": 0, "matvec": 1 + 3 * LAYERS},
    "oproj": {"matvec": LAYERS},
    "lmhead": {"matvec": 2},
}
# The row programs that then take norms, scales and sums, up to 128 tokens and above.
PROGRAMS = {
    "router": (0, 0),
    "attn": (0, 0),
    "matvec": (1, 1),
    "qkrope": (6, 0),
    "qkv": (11, LAYERS),
    "oproj": (LAYERS - 1, LAYERS - 1),
    "lmhead": (1, 1),
}
EXACT_HEIRS = {"qkv": {"x_qkrope": 2 * LAYERS}, "qkrope": {"x_qkrope": 2 * LAYERS}, "attn": {"x_attn": LAYERS}}


@pytest.fixture
def switch_off(host, monkeypatch):
    switches = {window.name: window.switch for window in Probe(host.probe).windows()}
    return lambda name, value="1": monkeypatch.setenv(switches[name], value)


@pytest.mark.parametrize(("tokens", "sequences"), BATCHES)
@pytest.mark.parametrize("window", SWITCHED)
def test_smaller_windows_take_over(match, switch_off, window, tokens, sequences):
    switch_off(form(window, tokens))
    matching = match(PLAIN["flint"], tokens, sequences)
    counts = full_counts(FLINT, tokens, sequences, **{window: 0}, **SWITCHED[window])
    if window == "router":  # `qkv` takes the norm and the logits
        counts[form("qkv", tokens)] += MOE_LAYERS
    counts["rows"] += PROGRAMS[window][tokens > 128]
    assert matching.counts() == counts | (EXACT_HEIRS.get(window, {}) if tokens > 128 else {})
    assert len(products_left(matching)) == (window == "matvec")
    assert swallowed(matching) == []


@pytest.mark.parametrize(("tokens", "sequences"), BATCHES)
@pytest.mark.parametrize(
    ("family", "window", "single"), [("llama", "denseffn", "matvec"), ("qwen3moe", "moeffn", "matvec_id")]
)
def test_without_its_window_an_ffn_goes_product_by_product(
    match, switch_off, family, window, single, tokens, sequences
):
    switch_off(form(window, tokens))
    case = PLAIN[family]
    matching = match(case, tokens, sequences)
    # At one token, gate and up stay with stock's fused kernel.
    assert len(products_left(matching)) == 2 * case.preset.layers * (tokens == 1)
    assert reasons(matching, form(single, tokens)).startswith("stock fuses") == (tokens == 1)
    assert form(window, tokens) not in matching.counts()
    assert swallowed(matching) == []


@pytest.mark.parametrize(("tokens", "sequences"), BATCHES)
def test_without_row_programs_their_nodes_go_to_stock(match, switch_off, tokens, sequences):
    switch_off("rows")
    matching = match(PLAIN["flint"], tokens, sequences)
    assert matching.counts() == full_counts(FLINT, tokens, sequences, rows=0)
    assert [node.op for node in matching.left_to_stock()] == ["GET_ROWS", "GET_ROWS", "GET_ROWS", "ADD"]


@pytest.mark.parametrize(("tokens", "sequences"), BATCHES)
@pytest.mark.parametrize(
    ("name", "scan", "count"), [("qwen35-35b", "GATED_DELTA_NET", 3), ("nemotron-30b", "SSM_SCAN", 2)]
)
def test_without_its_window_a_mixer_leaves_stock_its_scan(match, switch_off, name, scan, count, tokens, sequences):
    switch_off(form("recurrent", tokens))
    matching = match(PUBLISHED[name], tokens, sequences)
    assert [node.op for node in matching.left_to_stock()].count(scan) == count
    assert (products_left(matching), swallowed(matching)) == ([], [])


def test_each_row_of_the_table_has_a_switch_that_spares_the_other_sizes(host, record, switch_off):
    seen = set()
    for case, (tokens, sequences) in product((MANY_EXPERTS["flint"], PUBLISHED["nemotron-30b"]), BATCHES):
        with record(case, tokens, sequences) as graph:
            # Single expert products and the exact prefill windows match only without wider ones.
            bases = [form("moeffn", tokens), form("qkrope", tokens), form("matvec_id", tokens), form("attn", tokens)]
            for count in range(len(bases) + 1):
                for base in bases[:count]:
                    switch_off(base)
                before = graph.match().counts()
                for window in Probe(host.probe).windows():
                    if window.name not in bases[:count]:
                        switch_off(window.name)
                        after = graph.match().counts()
                        switch_off(window.name, "0")
                        assert window.name not in after
                        assert (after != before) == (window.name in before), (window.name, tokens)
                seen |= set(before)
            for base in bases:
                switch_off(base, "0")
    assert seen == {window.name for window in Probe(host.probe).windows() if window.level != "approximate"}


def test_the_released_switch_for_x_moeffn_changes_nothing(match, monkeypatch):
    monkeypatch.setenv("GGML_FLASHRT_NO_BATCHED", "1")
    counts = match(MANY_EXPERTS["flint"], 129).counts()
    assert set(counts) == {"x_qkrope", "x_attn", "x_moeffn", "rows"}
    for value in "01":
        monkeypatch.setenv("FRT_X_MOEFFN", value)
        assert match(MANY_EXPERTS["flint"], 129).counts() == counts


def test_approximate_attention_needs_its_own_switch(match, monkeypatch):
    assert "attndec" not in match(PLAIN["flint"], 1, 1).counts()
    monkeypatch.setenv("FRT_ATTNDEC", "1")
    assert match(PLAIN["flint"], 1, 1).counts()["attndec"] == LAYERS
    monkeypatch.setenv("GGML_FLASHRT_NO_BATCHED", "1")
    assert "attndec" not in match(PLAIN["flint"], 1, 1).counts()


@pytest.mark.parametrize(("tokens", "sequences"), BATCHES)
def test_the_switches_over_many_windows(record, monkeypatch, tokens, sequences):
    everything = full_counts(FLINT, tokens, sequences)
    with record(PLAIN["flint"], tokens, sequences) as graph:
        exact = everything if tokens == 1 else EXACT_HEIRS["qkv"] | EXACT_HEIRS["attn"] if tokens > 128 else {}
        monkeypatch.setenv("GGML_FLASHRT_NO_BATCHED", "1")
        assert graph.match().counts() == {"rows": ANY} | exact
        monkeypatch.setenv(DISABLE_ALL, "1")
        assert graph.match().counts() == {}
        for value in ("0", ""):
            monkeypatch.setenv("GGML_FLASHRT_NO_BATCHED", value)
            monkeypatch.setenv(DISABLE_ALL, value)
            assert graph.match().counts() == everything, value


@pytest.mark.parametrize(("most", "layers"), [(7, 0), (8, LAYERS)])
def test_attention_takes_no_more_sequences_than_it_is_allowed(match, monkeypatch, most, layers):
    monkeypatch.setenv("FRT_B_ATTN_MAX_SEQ", str(most))
    assert match(PLAIN["flint"], 8, 8).counts() == full_counts(FLINT, 8, 8, attn=layers)
