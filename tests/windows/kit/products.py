"""Lone products, with inputs that no model can be made to give. As a program, it computes all on the build given."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml_flashrt.host.ggml import GraphBuilder, Tensor, new_graph
from ggml_flashrt.models.tensors import TYPE_IDS
from kit.formats import BATCHES, NAMES, takes_dense, takes_routed, whole_blocks
from kit.matchings import LARGEST_BATCHED, form
from kit.trials import TRIAL_MARK

ROWS, EXPERTS, SLOTS = 32, 4, 3
GAINS = np.array([2**17, 1, 0], np.float32)  # of the tokens in turn
# ggml pads a matrix unless its width is a multiple of 512. With the first, it ends at the last byte of its buffer.
WIDTHS = (512, 576, 2880)


@dataclass(frozen=True)
class Products:
    """One matrix, alone in its buffer, and a batch of each size."""

    kind: str
    width: int
    routed: bool
    sizes: tuple[int, ...]

    @property
    def windows(self) -> list[str]:
        return [form("matvec_id" if self.routed else "matvec", tokens) for tokens in self.sizes]

    @property
    def gains(self) -> np.ndarray:
        """Of each row of the outputs."""
        return np.resize(GAINS, sum(self.sizes)).repeat(SLOTS if self.routed else 1)[:, None]

    def build(self, graph: GraphBuilder, gained: bool = True) -> list[Tensor]:
        random = np.random.default_rng(0)
        values = random.standard_normal((EXPERTS, ROWS, self.width), np.float32)
        values[:, ::5, :256] = 0  # whole blocks, whose scales are then zero
        matrix = graph.encoded(values if self.routed else values[0], TYPE_IDS[self.kind])
        rows = random.standard_normal((sum(self.sizes), self.width), np.float32)
        if gained:
            rows *= np.resize(GAINS, len(rows))[:, None]
        return [graph.output(self._product(graph, matrix, x)) for x in np.split(rows, np.cumsum(self.sizes)[:-1])]

    def _product(self, graph: GraphBuilder, matrix: Tensor, x: np.ndarray) -> Tensor:
        if not self.routed:
            return graph.op("mul_mat", matrix, graph.input(x))
        # Every token is on the last expert, and every other one twice.
        ids = np.resize(np.array([[EXPERTS - 1, 0, EXPERTS - 1], [1, EXPERTS - 1, 2]], np.int32), (len(x), SLOTS))
        return graph.op("mul_mat_id", matrix, graph.input(x[:, None]), graph.input(ids))


def each_taken(sizes: Sequence[int], on_hopper: bool = True) -> list[Products]:
    """Those that a window takes."""
    sizes = [tokens for tokens in sizes if on_hopper or tokens <= LARGEST_BATCHED]
    return [
        Products(kind, whole_blocks(kind, width), routed, taken)
        for kind in NAMES
        for routed, takes in ((False, takes_dense), (True, takes_routed))
        if (taken := tuple(tokens for tokens in sizes if takes(kind, tokens)))
        for width in WIDTHS
    ]


def compute(products: Products, build: Path, plain_on_cpu: bool = False) -> np.ndarray:
    with new_graph(build, cpu=plain_on_cpu) as graph:
        outputs = products.build(graph, gained=not plain_on_cpu)
        graph.allocate()
        graph.compute()
        return np.concatenate([graph.read(tensor) for tensor in outputs])


def compute_each(every: list[Products], build: Path, plain_on_cpu: bool = False) -> list[np.ndarray]:
    """Each gets its own part of the log."""
    results = []
    for products in every:
        print(f"\n{TRIAL_MARK}{products}", file=sys.stderr, flush=True)
        results.append(compute(products, build, plain_on_cpu))
    return results


if __name__ == "__main__":
    compute_each(each_taken((1, *BATCHES), on_hopper=sys.argv[2] == "True"), Path(sys.argv[1]))
