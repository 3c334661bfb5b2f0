"""Running many seeds of a recipe in one process, through `call_in_process`."""

import sys
from dataclasses import dataclass, field

import numpy as np
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import empty_graph
from ggml_flashrt.host.probe import Probe
from kit.interpreter import run_with_windows
from kit.sketch import sketched
from kit.trials import TRIAL_MARK


@dataclass
class Computed:
    name: str
    outputs: list
    tokens: int
    windows: list = field(default_factory=list)
    matches: list = field(default_factory=list)


def _read(sketch, seed):
    name = f"seed {seed}, {sketch.tokens} tokens, format {sketch.format!r} ({', '.join(sketch.oddities) or 'plain'})"
    return Computed(name, [sketch.graph.read(tensor) for tensor in sketch.outputs], sketch.tokens)


def compute_seeds(recipe, seeds, build, cpu=False):
    """By the backend, for the seeds whose nodes it supports. Each gets its own part of the log."""
    results = []
    for seed in seeds:
        with sketched(build, recipe, seed, cpu) as sketch:
            if sketch.graph.is_supported() and (cpu or not sketch.trips_cuda):
                print(f"\n{TRIAL_MARK}{seed}", file=sys.stderr, flush=True)
                sketch.graph.compute()
                results.append(_read(sketch, seed))
    return results


def compute_each(recipes, build, cpu=False):
    return [result for seed, recipe in enumerate(recipes) for result in compute_seeds(recipe, [seed], build, cpu)]


def few_tokens_or_quants(recipe, seeds, build):
    """racecheck faults on cuBLAS, which has the others."""

    def keeps_from_cublas(seed):
        with sketched(build, recipe, seed) as sketch:
            return not sketch.oddities and (sketch.tokens <= 128 or sketch.format == Type.Q8_0)

    compute_seeds(recipe, list(filter(keeps_from_cublas, range(seeds))), build)


def interpret_seeds(recipe, seeds, build, spoil=None):
    """Pairs of results: by ggml's CPU backend, and with the matchers' plans interpreted. `spoil` may edit a plan."""
    probe = Probe(Builds(build.parent).probe)
    results = []
    for seed in seeds:
        with sketched(build, recipe, seed, cpu=True) as sketch, empty_graph(probe) as graph, np.errstate(all="ignore"):
            for node in sketch.graph.nodes():
                graph.add(node)
            matching = graph.match()
            for match in matching.matches if spoil else ():
                spoil(match.plan)
            run_with_windows(graph, sketch.graph.backend, matching)
            results.append(_read(sketch, seed))
            results[-1].windows, results[-1].matches = list(matching.counts()), matching.matches
    return list(zip(compute_seeds(recipe, seeds, build, cpu=True), results, strict=True))
