"""Real llama.cpp graphs, and what the matchers make of them. None of this needs a GPU."""

import ctypes
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ggml_flashrt.host.binding import Model
from ggml_flashrt.host.probe import Probe


@dataclass(frozen=True)
class Gpu:
    """What the matchers know about a GPU."""

    compute_capability: int
    sm_count: int
    shared_bytes: int


H100 = Gpu(90, 132, 227 << 10)


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    computes: bool  # false for a view
    nvfp4: bool  # its first operand is NVFP4


@dataclass(frozen=True)
class Match:
    window: str
    first: int
    last: int


@dataclass(frozen=True)
class Decline:
    window: str
    node: int
    reason: str


@dataclass(frozen=True)
class Matching:
    nodes: list[Node]
    matches: list[Match]  # a stage has the span of its window
    declines: list[Decline]

    def left_to_stock(self) -> list[Node]:
        covered = {index for match in self.matches for index in range(match.first, match.last + 1)}
        return [node for index, node in enumerate(self.nodes) if node.computes and index not in covered]


class Graph:
    """The allocated graph of one batch. Nodes are named by their index."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle = handle

    def match(self, gpu: Gpu = H100) -> Matching:
        """Run the matchers, under this process's switches."""
        shared_bytes = ctypes.c_size_t(gpu.shared_bytes)
        report = json.loads(
            self._library.frt_graph_match(self._handle, gpu.compute_capability, gpu.sm_count, shared_bytes)
        )
        return Matching(
            [Node(**node) for node in report["nodes"]],
            [Match(**match) for match in report["matches"]],
            [Decline(**decline) for decline in report["declines"]],
        )

    def spread(self) -> None:
        """Give every node memory of its own, much as the CUDA backend does for the nodes that it fuses."""
        self._library.frt_graph_spread(self._handle)

    def alias(self, node: int, onto: int, offset: int = 0) -> None:
        """Move a node's memory to `offset` bytes past another's, as an allocator might."""
        self._library.frt_graph_alias(self._handle, node, onto, offset)

    def expose(self, node: int) -> None:
        """Give a node a reader outside the graph."""
        self._library.frt_graph_expose(self._handle, node)


@contextmanager
def recorded_graph(probe: Probe, model: Model, tokens: int, **settings: Any) -> Iterator[Graph]:
    """Decode one batch and yield its graph; `settings` are fields of `llama_context_params`."""
    library = probe.library
    library.frt_graph_new.restype = ctypes.c_void_p
    library.frt_graph_match.restype = ctypes.c_char_p
    handle = ctypes.c_void_p(library.frt_graph_new())
    record = ctypes.cast(library.frt_graph_record, model.llama.ggml_backend_sched_eval_callback)
    sizes = {"n_ctx": max(tokens, 256), "n_batch": max(tokens, 32), "n_ubatch": max(tokens, 32)}
    try:
        with model.context(cb_eval=record, cb_eval_user_data=handle, **sizes | settings) as context:
            context.decode([token % model.n_vocab for token in range(tokens)])
            yield Graph(library, handle)
    finally:
        library.frt_graph_free(handle)
