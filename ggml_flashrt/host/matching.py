"""What the overlay's matchers make of a model's graphs."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host import driver
from ggml_flashrt.host.binding import captured_log, load_binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import Gpu, Matching, load_for_recording, recorded_graph
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.tools import cause

Batch = tuple[int, int]  # tokens, and the sequences that they belong to
ONE_TOKEN = (1, 1)
BATCHES = {"1 token": ONE_TOKEN, "8 tokens, one for each of 8 sequences": (8, 8), "512 tokens of one prompt": (512, 1)}
MOST_BATCHED_TOKENS = 128
LEAST_ARCH = 80


def target_gpu() -> Gpu | None:
    """This machine's first GPU on which windows run."""
    gpus = (Gpu(int(gpu.arch), gpu.sm_count, gpu.shared_bytes) for gpu in driver.installed_gpus())
    return next((gpu for gpu in gpus if gpu.compute_capability >= LEAST_ARCH), None)


def has_product_windows(tokens: int, stands_in: bool = False) -> bool:
    """Whether this machine's GPU has windows for the products of such a batch. Those for prefill need Hopper.

    A Hopper that `stands_in` for another GPU does without them.
    """
    gpu = target_gpu()
    return tokens <= MOST_BATCHED_TOKENS or (not stands_in and (gpu is None or gpu.compute_capability == 90))


def match_model(builds: Builds, path: Path, gpu: Gpu, cache: KvCache = F16_CACHE) -> dict[str, Matching]:
    """What the matchers make of each of the `BATCHES`."""
    return dict(zip(BATCHES, match_batches(builds, path, gpu, BATCHES.values(), cache), strict=True))


def match_batches(
    builds: Builds, path: Path, gpu: Gpu, batches: Iterable[Batch], cache: KvCache = F16_CACHE
) -> list[Matching]:
    """What the matchers make of each batch, under this process's switches."""
    llama, probe = load_binding(builds.flashrt), Probe(builds.probe)
    matchings = []
    with captured_log(llama) as log:
        try:
            with load_for_recording(llama, path) as model:
                for tokens, sequences in batches:
                    with recorded_graph(probe, model, tokens, sequences, None, **cache.settings) as graph:
                        graph.spread()
                        matchings.append(graph.match(gpu))
        except UserError as error:
            reason = cause("".join(log))
            fix = "give a model that it supports" + ("" if cache == F16_CACHE else ", or other cache types")
            raise UserError(f"llama.cpp cannot decode {path}: {reason}; {fix}.") from error
    return matchings


def window_shares(matching: Matching) -> dict[str, float]:
    """The share of a token's weight bytes that each window takes. A stage's part counts for its window."""
    total = sum(node.weight_bytes for node in matching.nodes if node.computes)
    owners = {index: match.window for match in reversed(matching.matches) for index in match.span}
    taken: Counter[str] = Counter()
    for index, window in owners.items():
        taken[window] += matching.nodes[index].weight_bytes
    return {window: size / total for window, size in taken.items() if size}


def weight_share(matching: Matching) -> float:
    """The share of a token's weight bytes that windows take."""
    return sum(window_shares(matching).values())
