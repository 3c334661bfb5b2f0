"""Which windows take a model's graphs, and why others decline."""

from collections.abc import Iterator
from pathlib import Path

from ggml_flashrt.checks.stats import format_counts
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.binding import captured_log, load_binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import Decline, Gpu, Matching, Node, load_for_recording, recorded_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.tools import cause

# Tokens, and the sequences that they belong to.
BATCHES = {"1 token": (1, 1), "8 tokens, one for each of 8 sequences": (8, 8), "512 tokens of one prompt": (512, 1)}
PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


def match_model(builds: Builds, path: Path, gpu: Gpu) -> dict[str, Matching]:
    """What the matchers make of each of the `BATCHES`, under this process's switches."""
    llama, probe = load_binding(builds.flashrt), Probe(builds.probe)
    matchings = {}
    with captured_log(llama) as log:
        try:
            with load_for_recording(llama, path) as model:
                for name, (tokens, sequences) in BATCHES.items():
                    with recorded_graph(probe, model, tokens, sequences) as graph:
                        graph.spread()
                        matchings[name] = graph.match(gpu)
        except UserError as error:
            reason = cause("".join(log))
            raise UserError(f"llama.cpp cannot decode {path}: {reason}; give a model that it supports.") from error
    return matchings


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
