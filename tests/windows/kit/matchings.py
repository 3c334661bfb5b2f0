"""What the matchers should make of a graph, worked out from the preset and from the graph's edges."""

from collections import Counter
from itertools import combinations

import pytest

VIEWS = ("RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE")
LARGEST_BATCHED = 128
each_form = pytest.mark.parametrize("tokens", [1, 8, LARGEST_BATCHED + 1])


def prefix(tokens):
    return "" if tokens == 1 else "b_" if tokens <= LARGEST_BATCHED else "p_"


def form(window, tokens):
    """The name of a one-token window's form for a batch."""
    return window if tokens == 1 or window == "rows" else prefix(tokens) + window.replace("matvec", "matmul")


def full_counts(preset, tokens, sequences=1, **changes):
    """How often each window matches when none declines, but for `changes`, which go by one-token names."""
    moe_layers = preset.layers - preset.dense_layers if preset.experts else 0
    attends = tokens <= LARGEST_BATCHED or tokens > sequences
    scales = (preset.embedding_multiplier != 1) + (preset.logit_divisor != 1 and tokens * preset.vocab % 4 == 0)
    counts = {
        "qkv": preset.layers,
        "qkrope": preset.layers,
        "attn": preset.layers * attends,
        # The last layer picks the output rows between its projection and its residual.
        "oproj": preset.layers - 1,
        "matvec": 1,
        "rows": 1 + scales,
        "denseffn": preset.layers - moe_layers,
        "moeffn": moe_layers,
        "router": moe_layers,
        "lmhead": 1,
    }
    return {form(window, tokens): count for window, count in (counts | changes).items() if count}


def programs(matching):
    """How often each row program matches, by the ops of its nodes."""
    rows = ([matching.nodes[index] for index in match.span] for match in matching.matches if match.window == "rows")
    return Counter(" ".join(node.op for node in nodes if node.computes) for nodes in rows)


def wide_counts(matching):
    """Without the row programs, which take whatever small nodes the others leave."""
    return {window: count for window, count in matching.counts().items() if window != "rows"}


def products_left(matching):
    """Those with quantized weights."""
    return [node.name for node in matching.left_to_stock() if node.weight_type not in ("", "f32", "f16", "bf16")]


def reasons(matching, window):
    return " | ".join(sorted({decline.reason for decline in matching.declines if decline.window == window}))


def first_match(matching, window):
    return next(match for match in matching.matches if match.window == window)


def find(matching, match, op):
    """The nodes of a match that have this op."""
    return [index for index in match.span if matching.nodes[index].op == op]


def viewed(nodes, index):
    """The node whose values a view shows; None for a view of a weight or of the cache."""
    while index is not None and nodes[index].op in VIEWS:
        index = next(iter(nodes[index].sources), None)
    return index


def outputs(matching, match, exposed=()):
    """The nodes inside a window that something outside it reads."""
    nodes = matching.nodes
    read = {source for node in nodes[match.last + 1 :] for source in node.sources} | {*exposed, len(nodes) - 1}
    stores = set(find(matching, match, "SET_ROWS"))  # read through the cache, and not along an edge
    return sorted({viewed(nodes, index) for index in read if nodes[index].size} & set(match.span) | stores)


def swallowed(matching, exposed=()):
    """The outputs that their window does not write."""
    return [
        (match.window, index, matching.nodes[index].op)
        for match in matching.matches
        for index in outputs(matching, match, exposed)
        if matching.nodes[index].address not in match.writes
    ]


def overlap(one, other):
    return one.address < other.address + other.size and other.address < one.address + one.size


def clashing_outputs(matching):
    """The pairs of outputs of one window that share memory."""
    return [
        (match.window, one, other)
        for match in matching.matches
        for one, other in combinations(outputs(matching, match), 2)
        if overlap(matching.nodes[one], matching.nodes[other])
    ]
