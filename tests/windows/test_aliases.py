"""The allocator may give a window's output the memory of anything that the unfused nodes would have done with."""

import random

import numpy as np
import pytest

from ggml_flashrt.host.ggml import new_graph
from ggml_flashrt.host.graph import empty_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.tensors import TYPE_IDS
from kit.cases import PLAIN, STAGES, WHOLE_LAYERS
from kit.matchings import (
    clashing_outputs,
    each_form,
    find,
    first_match,
    form,
    outputs,
    overlap,
    products_left,
    reasons,
    swallowed,
)

CASES = PLAIN | WHOLE_LAYERS
TRIALS = 40
ALIGNED, MISALIGNED = 64, 4


@each_form
@pytest.mark.parametrize(("family", "window"), [("llama", "oproj"), ("llama", "denseffn"), ("flint", "moeffn")])
@pytest.mark.parametrize(("offset", "taken"), [(0, True), (ALIGNED, False), (-ALIGNED, False)])
def test_a_sum_may_replace_its_residual_but_not_straddle_it(record, family, window, tokens, offset, taken):
    with record(PLAIN[family], tokens) as graph:
        before = graph.match()
        wide = first_match(before, form(window, tokens))
        graph.alias(wide.last, min(before.nodes[wide.last].sources), offset)
        after = graph.match()
    owner = next(match for match in after.matches if wide.last in match.span)
    assert owner.window == (wide.window if taken else "rows")
    assert taken or owner.plan["overwrites_operand"]  # so that it goes through scratch, or runs in one block
    assert (products_left(after), swallowed(after)) == ([], [])


@pytest.mark.parametrize(("tokens", "reason"), [(1, "stock fuses"), (8, "overwrites"), (129, "overwrites")])
def test_qkv_declines_when_two_of_its_outputs_meet(record, monkeypatch, tokens, reason):
    monkeypatch.setenv(f"GGML_FLASHRT_NO_{form('qkrope', tokens).upper()}", "1")
    name = form("qkv", tokens)
    with record(PLAIN["llama"], tokens) as graph:
        before = graph.match()
        qkv = first_match(before, name)
        graph.alias(qkv.last, find(before, qkv, "MUL")[0], ALIGNED)  # onto the normed rows, which K and V still read
        after = graph.match()
    assert after.counts()[name] == before.counts()[name] - 1
    assert reason in reasons(after, name)


@pytest.mark.parametrize(("offset", "taken"), [(0, True), (ALIGNED, False)])
def test_the_final_norm_may_replace_its_input_but_not_straddle_it(record, offset, taken):
    with record(PLAIN["llama"], 8) as graph:
        before = graph.match()
        head = first_match(before, "b_lmhead")
        graph.alias(find(before, head, "MUL")[0], before.nodes[head.first].sources[0], offset)
        after = graph.match()
    assert ("b_lmhead" in after.counts()) == taken
    assert products_left(after) == []


def test_one_tokens_expert_product_declines_to_overwrite_its_input(record, monkeypatch):
    case = STAGES["qwen3moe-no-moeffn"]
    for name, value in case.switches.items():
        monkeypatch.setenv(name, value)
    with record(case, 1) as graph:
        before = graph.match()
        down = first_match(before, "matvec_id")
        graph.alias(down.last, before.nodes[down.first].sources[0])
        after = graph.match()
    assert after.counts()["matvec_id"] == before.counts()["matvec_id"] - 1


@pytest.mark.parametrize(("tokens", "lost"), [(1, 1), (8, 0)])
def test_only_the_exact_window_minds_an_overlap_that_stops_stocks_fusion(record, tokens, lost):
    name = form("moeffn", tokens)
    with record(PLAIN["flint"], tokens) as graph:
        before = graph.match()
        moe = first_match(before, name)
        slots_summed = find(before, moe, "ADD")[PLAIN["flint"].preset.experts_used - 2]
        graph.alias(slots_summed, find(before, moe, "EXP")[0])  # onto the rescale's factor
        after = graph.match()
    assert after.counts()[name] == before.counts()[name] - lost
    assert ("stock fuses" in reasons(after, name)) == bool(lost)


@each_form
@pytest.mark.parametrize("family", CASES)
def test_no_window_writes_to_a_misaligned_address(record, family, tokens):
    with record(CASES[family], tokens) as graph:
        before = graph.match()
        for match in before.matches:
            if before.nodes[match.last].op != "SET_ROWS":
                graph.alias(match.last, match.last, MISALIGNED)
        after = graph.match()
    assert after.matches != before.matches
    assert [match for match in after.matches if any(address % 16 for address in match.writes)] == []


@each_form
@pytest.mark.parametrize("family", CASES)
def test_random_aliases_never_make_a_window_race_with_itself(record, family, tokens):
    generator = random.Random(f"{family} {tokens}")
    with record(CASES[family], tokens) as graph:
        whole, changed = graph.match(), 0
        for _ in range(TRIALS):
            graph.spread()
            for match in generator.sample(whole.matches, 3):
                near = [source for index in match.span for source in whole.nodes[index].sources]
                movable = [index for index in outputs(whole, match) if whole.nodes[index].op != "SET_ROWS"]
                graph.alias(generator.choice(movable), generator.choice(near), generator.choice((0, ALIGNED)))
            matching = graph.match()
            changed += [match.span for match in matching.matches] != [match.span for match in whole.matches]
            assert clashing_outputs(matching) == []
            for match in matching.matches:
                total = matching.nodes[match.last]
                residuals = [matching.nodes[index] for index in total.sources if index < match.first]
                if total.op == "ADD" and not match.plan.get("overwrites_operand"):
                    assert all(total.address == node.address or not overlap(total, node) for node in residuals)
    assert changed


@each_form
@pytest.mark.parametrize("family", CASES)
def test_the_cpu_allocators_own_reuse_is_safe(record, family, tokens):
    with record(CASES[family], tokens, spread=False) as graph:
        matching = graph.match()
    assert matching.matches
    assert (clashing_outputs(matching), swallowed(matching)) == ([], [])


@each_form
@pytest.mark.parametrize("copied", ["matrix", "scales"])
def test_no_output_lands_on_the_schedulers_copy_of_experts(host, llama, tokens, copied):
    """Those of the CPU are copied for one node. Stock's weighted sum keeps the scaled product from running in place."""
    with new_graph(host.flashrt, cpu=True) as builder, empty_graph(Probe(host.probe)) as graph:
        leaves = {
            "matrix": builder.encoded(np.ones((8, 64, 256)), TYPE_IDS["NVFP4"]),
            "scales": builder.weight(np.ones((8, 1), np.float32)),
        }
        builder.expand(builder.op("view_1d", leaves[copied], 0, 0))  # node 0, for its address
        ids = builder.input(np.zeros((tokens, 2), np.int32))
        product = builder.op("mul_mat_id", leaves["matrix"], builder.input(np.ones((tokens, 2, 256), np.float32)), ids)
        factors = builder.op("get_rows", builder.op("repeat_4d", leaves["scales"], 1, 8, tokens, 1), ids)
        builder.output(builder.op("mul", product, factors))
        builder.allocate()
        for node in builder.nodes():
            graph.add(node)
        last = first_match(graph.match(), form("matvec_id", tokens)).last
        graph.alias(last, 0)
        assert "a copy of the weights" in reasons(graph.match(), form("matvec_id", tokens))
