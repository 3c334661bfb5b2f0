"""A window writes every value inside it that something else reads, or declines."""

import random

import pytest

from kit.cases import CACHES, PLAIN, PUBLISHED, TENSORS, WHOLE_LAYERS
from kit.matchings import each_form, find, first_match, form, reasons, swallowed

CASES = (
    PLAIN | CACHES | WHOLE_LAYERS | {name: TENSORS[name] for name in ("llama-biases", "flint-no-scales", "router-bias")}
)
TRIALS = 25


@each_form
@pytest.mark.parametrize("family", ["flint", "granitemoe", *WHOLE_LAYERS])
def test_no_single_node_is_swallowed(record, family, tokens):
    with record(CASES[family], tokens) as graph:
        whole = graph.match()
        one_of_each = {match.window: match for match in reversed(whole.matches)}
        for index in sorted({index for match in one_of_each.values() for index in match.span}):
            graph.expose(index)
            assert swallowed(graph.match(), [index]) == []
            graph.expose(index, False)


@each_form
@pytest.mark.parametrize("name", CASES)
def test_no_node_of_a_random_set_is_swallowed(record, name, tokens):
    generator, at_risk = random.Random(f"{name} {tokens}"), 0
    with record(CASES[name], tokens) as graph:
        whole = graph.match()
        candidates = range(len(whole.nodes) - 1)  # the last node is an output already
        for _ in range(TRIALS):
            exposed = generator.sample(candidates, generator.choice((2, 5, 20)))
            at_risk += bool(swallowed(whole, exposed))
            for index in exposed:
                graph.expose(index)
            matching = graph.match()
            assert matching.matches
            assert swallowed(matching, exposed) == [], exposed
            for index in exposed:
                graph.expose(index, False)
    assert at_risk > TRIALS / 2  # the windows of the untouched graph would have failed


@each_form
def test_qkv_writes_an_exposed_norm(record, tokens):
    with record(PLAIN["llama"], tokens) as graph:
        before = graph.match()
        qkv = first_match(before, form("qkv", tokens))
        normed = find(before, qkv, "MUL")[0]
        graph.expose(normed)
        after = first_match(graph.match(), qkv.window)
    assert after.span == qkv.span
    assert set(after.writes) - set(qkv.writes) == {before.nodes[normed].address}


@each_form
@pytest.mark.parametrize("window", ["denseffn", "moeffn"])
def test_an_exposed_hidden_row_costs_only_its_own_layer_the_window(record, window, tokens):
    name = form(window, tokens)
    with record(PLAIN["flint"], tokens) as graph:
        before = graph.match()
        graph.expose(find(before, first_match(before, name), "SWIGLU")[0])
        after = graph.match()
    assert after.counts()[name] == before.counts()[name] - 1
    assert "read outside" in reasons(after, name)


@each_form
@pytest.mark.parametrize(("family", "op"), [("qwen35-35b", "GATED_DELTA_NET"), ("nemotron-30b", "SSM_SCAN")])
def test_an_exposed_scan_costs_only_its_own_layer_the_window(record, family, op, tokens):
    name = form("recurrent", tokens)
    with record(PUBLISHED[family], tokens) as graph:
        before = graph.match()
        graph.expose(find(before, first_match(before, name), op)[0])
        after = graph.match()
    assert after.counts()[name] == before.counts()[name] - 1
    assert "read outside" in reasons(after, name)
