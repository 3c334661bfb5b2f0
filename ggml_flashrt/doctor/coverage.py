"""Which windows take a model's graphs, and why others decline."""

from collections.abc import Iterator

from ggml_flashrt.host.graph import Decline, Matching, Node
from ggml_flashrt.host.stats import format_counts

PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


def describe_matching(matching: Matching) -> Iterator[tuple[str, str]]:
    left = matching.left_to_stock()
    nodes, nvfp4 = sum(node.computes for node in matching.nodes), _nvfp4_products(matching.nodes)
    yield "windows", format_counts(matching.counts())
    yield (
        "taken",
        f"{nodes - len(left):,} of {nodes:,} nodes, {nvfp4 - _nvfp4_products(left):,} of {nvfp4:,} NVFP4 products",
    )
    if others := [node for node in left if node.op in PRODUCTS and not node.nvfp4]:
        yield "left to stock", f"products that are not NVFP4: {len(others):,}, first {others[0].name}"
    by_reason: dict[str, list[Decline]] = {}
    for decline in matching.declines:
        by_reason.setdefault(decline.reason, []).append(decline)
    for reason, declines in by_reason.items():
        windows = ", ".join(dict.fromkeys(decline.window for decline in declines))
        yield "declined", f"{windows}: {reason} (first at {matching.nodes[declines[0].node].name})"


def _nvfp4_products(nodes: list[Node]) -> int:
    return sum(node.nvfp4 and node.op in PRODUCTS for node in nodes)
