"""Which windows take a model's graphs, and why others decline."""

from collections.abc import Iterator

from ggml_flashrt.host.graph import Decline, Matching, Node
from ggml_flashrt.host.matching import BATCHES, match_model, weight_share
from ggml_flashrt.host.stats import format_counts

__all__ = ["BATCHES", "describe_matching", "match_model", "products_left"]


def describe_matching(matching: Matching) -> Iterator[tuple[str, str]]:
    left = matching.left_to_stock()
    nodes = sum(node.computes for node in matching.nodes)
    yield "windows", format_counts(matching.counts())
    yield "taken", f"{weight_share(matching):.0%} of the weight bytes, and {nodes - len(left):,} of {nodes:,} nodes"
    total = sum(node.weight_bytes for node in matching.nodes if node.computes)
    for kind, products in products_left(matching).items():
        share = sum(node.weight_bytes for node in products) / total
        yield (
            "left to stock",
            f"{kind} products: {len(products):,}, with {share:.0%} of the bytes, first {products[0].name}",
        )
    by_reason: dict[str, list[Decline]] = {}
    for decline in matching.declines:
        by_reason.setdefault(decline.reason, []).append(decline)
    for reason, declines in by_reason.items():
        windows = ", ".join(dict.fromkeys(decline.window for decline in declines))
        yield "declined", f"{windows}: {reason} (first at {matching.nodes[declines[0].node].name})"


def products_left(matching: Matching) -> dict[str, list[Node]]:
    """The products that no window takes, by the type of their weights."""
    by_type: dict[str, list[Node]] = {}
    for node in matching.left_to_stock():
        if node.weight_bytes:
            by_type.setdefault(node.weight_type.upper(), []).append(node)
    return by_type
