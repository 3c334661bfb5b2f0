"""Real llama.cpp graphs, and what the matchers make of them. None of this needs a GPU."""

import ctypes
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ggml_flashrt.host.binding import Context, Model, load_model
from ggml_flashrt.host.probe import Probe


@dataclass(frozen=True)
class Gpu:
    """What the matchers know about a GPU."""

    compute_capability: int
    sm_count: int
    shared_bytes: int


H100 = Gpu(90, 132, 227 << 10)
_NO_DEVICES = ctypes.c_void_p()  # an empty list, as null ends one


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    computes: bool  # false for a view, an empty node, or a branch that the host did not select
    nvfp4: bool  # its first operand is NVFP4
    sources: list[int]  # the nodes that it reads
    address: int
    size: int  # in bytes
    weight_bytes: int  # of the model's weights, which a product reads for one token
    weight_type: str  # ggml's name for their type, such as q8_0; empty if it reads none


@dataclass(frozen=True)
class Match:
    window: str
    first: int
    last: int
    plan: dict[str, Any]  # a struct of plan/plans.h, with addresses for pointers
    joins_attention: bool  # the attention that follows does the work of its stage

    @property
    def span(self) -> range:
        return range(self.first, self.last + 1)

    @property
    def writes(self) -> list[int]:
        """The addresses of its outputs."""
        plan = self.plan
        if "state" in plan:
            found = [plan["out"], *(plan[rows][key] for rows in ("history", "state") for key in ("out", "zeroed"))]
        elif "matrices" in plan:
            found = [plan["normed"], *plan["products"], *(ops["out"] for ops in plan["heads"]["ops"])]
        elif "ops" in plan:
            found = [plan["ops"][0]["out"]]
        else:
            aside = plan.get("aside", {})
            found = [plan.get("normed"), plan.get("merge", plan)["out"], aside.get("out"), aside.get("zeroed")]
        return list(filter(None, found))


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

    def counts(self) -> dict[str, int]:
        return dict(Counter(match.window for match in self.matches))

    def left_to_stock(self) -> list[Node]:
        covered = {index for match in self.matches for index in match.span}
        return [node for index, node in enumerate(self.nodes) if node.computes and index not in covered]


class Graph:
    """The allocated graph of one batch. Nodes are named by their index."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library = library
        self.handle = handle

    def add(self, node: ctypes.c_void_p) -> None:
        self._library.frt_graph_record(node, True, self.handle)

    def compute(self, backend: ctypes.c_void_p, nodes: range) -> None:
        """Compute some of the nodes, one by one."""
        if status := self._library.frt_graph_compute(self.handle, backend, nodes.start, nodes.stop):
            raise RuntimeError(f"ggml failed with status {status}")

    def match(self, gpu: Gpu = H100, number: int = 0) -> Matching:
        """Run the matchers, under this process's switches, for the GPU that has this number in CUDA."""
        shared_bytes = ctypes.c_size_t(gpu.shared_bytes)
        report = json.loads(
            self._library.frt_graph_match(self.handle, gpu.compute_capability, gpu.sm_count, shared_bytes, number)
        )
        return Matching(
            [Node(**node) for node in report["nodes"]],
            [Match(**match) for match in report["matches"]],
            [Decline(**decline) for decline in report["declines"]],
        )

    def spread(self) -> None:
        """Give every node memory of its own, much as the CUDA backend does for the nodes that it fuses."""
        self._library.frt_graph_spread(self.handle)

    def alias(self, node: int, onto: int, offset: int = 0) -> None:
        """Move a node's memory to `offset` bytes past another's, as an allocator might."""
        self._library.frt_graph_alias(self.handle, node, onto, offset)

    def expose(self, node: int, exposed: bool = True) -> None:
        """Give a node a reader outside the graph, or take it away."""
        self._library.frt_graph_expose(self.handle, node, exposed)


@contextmanager
def empty_graph(probe: Probe) -> Iterator[Graph]:
    library = probe.library
    library.frt_graph_new.restype = ctypes.c_void_p
    library.frt_graph_match.restype = ctypes.c_char_p
    handle = ctypes.c_void_p(library.frt_graph_new())
    try:
        yield Graph(library, handle)
    finally:
        library.frt_graph_free(handle)


def load_for_recording(llama: ModuleType, path: Path) -> AbstractContextManager[Model]:
    """Map a model for the CPU alone, with its weights as they are, so that its graphs have one split."""
    return load_model(llama, path, devices=ctypes.addressof(_NO_DEVICES), n_gpu_layers=0, use_extra_bufts=False)


@contextmanager
def recorded_graph(
    probe: Probe,
    model: Model,
    tokens: int,
    sequences: int = 1,
    prepare: Callable[[Context], None] | None = None,
    **settings: Any,
) -> Iterator[Graph]:
    """Yield the graph of one batch, whose tokens all ask for logits. It is built and allocated, but not computed.

    `model` comes from `load_for_recording`, and `settings` are fields of `llama_context_params`. `prepare` gets the
    context before the batch, as for setting adapters.
    """
    library = probe.library
    with empty_graph(probe) as graph:
        defaults = {
            "cb_eval": ctypes.cast(library.frt_graph_record, model.llama.ggml_backend_sched_eval_callback),
            "cb_eval_user_data": graph.handle,
            "abort_callback": ctypes.cast(library.frt_graph_abort, model.llama.ggml_abort_callback),
            "n_ctx": max(tokens, 256 * sequences),
            "n_seq_max": sequences,
            "n_batch": max(tokens, 32),
            "n_ubatch": max(tokens, 32),
            "n_threads": 1,
            "n_threads_batch": 1,
        }
        with model.context(**defaults | settings) as context:
            if prepare:
                prepare(context)
            context.decode([0] * tokens, sequences=[token * sequences // tokens for token in range(tokens)])
            yield graph
