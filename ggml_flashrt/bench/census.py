"""Which kernels a step launches, how often and for how long, in stock and in FlashRT."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ggml_flashrt.bench.cupti import Launch, Tracer
from ggml_flashrt.host.binding import Model, load_binding, load_model
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import H100
from ggml_flashrt.host.matching import has_product_windows, match_batches, target_gpu
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import AS_IF_TIMED, Rig

# With overlapping launches, a kernel's time would include its wait for the one before it.
ONE_BY_ONE = {"GGML_CUDA_DISABLE_GRAPHS": "1", "GGML_CUDA_PDL": "0", **AS_IF_TIMED}
STEPS = 4
FILL_BATCH = 512


@dataclass(frozen=True)
class Work:
    name: str
    sequences: int
    tokens: int  # of each sequence in a step
    depth: int  # tokens that each sequence has before the first step


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: float  # in a step
    seconds: float


@dataclass(frozen=True)
class Census:
    work: Work
    stock: list[Kernel]
    flashrt: list[Kernel]
    taken: tuple[str, ...] = ("NVFP4",)  # the types of weight of which the matchers take every product
    partly_taken: tuple[str, ...] = ()
    stands_in: bool = False  # the GPU acted as another

    @property
    def problems(self) -> list[str]:
        """Stock's product kernels carry their weights' type in their names, but for those of floats."""
        types = [kind for kind in self.taken + self.partly_taken if _products(self.stock, kind)]
        expects_windows = has_product_windows(self.work.sequences * self.work.tokens, self.stands_in)
        if (expects_windows and not types) or not self.flashrt:
            return ["stock launched no kernel that windows replace, or FlashRT none at all, so nothing was shown"]
        problems = []
        for kind in types:
            theirs, left = _products(self.stock, kind), _products(self.flashrt, kind)
            if kind in self.taken or sum(left.values()) >= sum(theirs.values()):
                problems += [
                    f"stock's {name} is still launched, {count:g} times a step" for name, count in left.items()
                ]
        return problems


def take_census(rig: Rig, model: Path, works: Sequence[Work], cupti: str) -> list[Census]:
    trace = partial(_trace_works, model, works, cupti)
    sides = [call_in_process(rig, build, trace, ONE_BY_ONE).result for build in (rig.builds.stock, rig.builds.flashrt)]
    types = call_in_process(rig, rig.builds.flashrt, partial(_taken_types, model, works), AS_IF_TIMED).result
    return [
        Census(work, stock, ours, wholly, partly, rig.stands_in)
        for work, stock, ours, (wholly, partly) in zip(works, *sides, types, strict=True)
    ]


def format_census(census: Census) -> str:
    sections = [f"{census.work.name}, after {census.work.depth:,} tokens: one step"]
    for side, kernels in (("stock", census.stock), ("FlashRT", census.flashrt)):
        total = Kernel("all", sum(each.launches for each in kernels), sum(each.seconds for each in kernels))
        rows = [(each.name, each.launches, each.seconds * 1e6) for each in (*kernels, total)]
        sections.append(tabulate(rows, (side, "launches", "µs"), "pipe", floatfmt=("", "g", ",.1f")))
    return "\n\n".join([*sections, *census.problems])


def _products(kernels: Sequence[Kernel], kind: str) -> dict[str, float]:
    return {kernel.name: kernel.launches for kernel in kernels if fnmatchcase(kernel.name, f"mul_mat*<{kind}>")}


def _taken_types(path: Path, works: Sequence[Work], build: Path) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """For each work, the types of weight that the matchers take wholly, and those that they take in part."""
    batches = [(work.sequences * min(work.tokens, FILL_BATCH), work.sequences) for work in works]
    types = []
    for matching in match_batches(Builds(build.parent), path, target_gpu() or H100, batches):
        taken = {matching.nodes[index].weight_type.upper() for match in matching.matches for index in match.span} - {""}
        left = {node.weight_type.upper() for node in matching.left_to_stock()}
        types.append((tuple(sorted(taken - left)), tuple(sorted(taken & left))))
    return types


def _trace_works(path: Path, works: Sequence[Work], cupti: str, build: Path) -> list[list[Kernel]]:
    tracer = Tracer(cupti)
    with load_model(load_binding(build), path) as model:
        return [_by_kernel(_trace(model, work, tracer)) for work in works]


def _trace(model: Model, work: Work, tracer: Tracer) -> list[Launch]:
    random, batch = np.random.default_rng(0), max(FILL_BATCH, work.sequences * work.tokens)
    cells = -(-(work.depth + (1 + STEPS) * work.tokens) // 256) * 256
    sizes = {"n_ctx": max(work.sequences * cells, batch), "n_seq_max": work.sequences}
    with model.context(**sizes, n_batch=batch, n_ubatch=batch) as context:

        def decode(sequences: list[int], logits: bool) -> None:
            context.decode(random.integers(model.n_vocab, size=len(sequences)).tolist(), logits, sequences)
            model.llama.llama_synchronize(context.handle)

        for sequence in range(work.sequences):
            for start in range(0, work.depth, batch):
                decode([sequence] * min(batch, work.depth - start), logits=False)
        step = partial(decode, np.arange(work.sequences).repeat(work.tokens).tolist(), logits=work.tokens == 1)
        step()
        with tracer.tracing() as launches:
            for _ in range(STEPS):
                step()
    return launches


def _by_kernel(launches: Sequence[Launch]) -> list[Kernel]:
    kernels = []
    for name, group in groupby(sorted(launches, key=attrgetter("kernel")), attrgetter("kernel")):
        seconds = [launch.seconds for launch in group]
        kernels.append(Kernel(name, len(seconds) / STEPS, sum(seconds) / STEPS))
    return sorted(kernels, key=attrgetter("seconds"), reverse=True)
