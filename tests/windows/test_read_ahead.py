"""Short attentions fetch slices of the next long cache, and nothing outside it."""

import numpy as np
import pytest

from ggml_flashrt.host.graph import empty_graph
from ggml_flashrt.host.probe import Probe
from kit.sketch import sketched

HEADS, HEAD_SIZE = 4, 128
CELL_BYTES, PIECE_BYTES = 2 * HEADS * HEAD_SIZE, 16 << 10
SHORT, LONG = 256, 7168


def attention_plans(host, lengths):
    def layers(sketch):
        graph = sketch.graph
        for cells in lengths:
            caches = (graph.weight(np.zeros((cells, HEADS, HEAD_SIZE), np.float16)) for _ in range(2))
            k, v = (graph.op("permute", cache, 0, 2, 1, 3) for cache in caches)
            q = graph.input(np.zeros((HEADS, 1, HEAD_SIZE), np.float32))
            mask = graph.input(np.zeros((1, cells), np.float16))
            sketch.output(graph.op("flash_attn_ext", q, k, v, mask, 0.125, 0.0, 0.0))

    with sketched(host.flashrt, layers, 0, cpu=True) as sketch, empty_graph(Probe(host.probe)) as graph:
        for node in sketch.graph.nodes():
            graph.add(node)
        return [match.plan for match in graph.match().matches]


@pytest.mark.parametrize("side", ["k", "v"])
def test_the_last_three_cover_the_cache_once(host, side):
    too_early, *readers, long, last = attention_plans(host, [SHORT] * 4 + [LONG, SHORT])
    reached = long[side]["data"]
    for plan in reversed(readers):
        assert plan["ahead"][side] == reached
        reached += plan["ahead"]["pieces"] * PIECE_BYTES
    assert reached == long[side]["data"] + LONG * CELL_BYTES
    assert [plan["ahead"]["pieces"] for plan in (too_early, long, last)] == [0, 0, 0]


def test_a_long_attention_leaves_no_time_to_read_ahead(host):
    assert [plan["ahead"]["pieces"] for plan in attention_plans(host, [LONG, LONG])] == [0, 0]
