"""Which windows must fire: those that the overlay's own matchers promise for a model.

The matchers see a graph that was built for the CPU, so a promise leaves out what only a run on the GPU can tell.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.driver import installed_gpus
from ggml_flashrt.host.graph import H100, Gpu, Matching
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.host.matching import Batch, match_batches, target_gpu, window_shares
from ggml_flashrt.host.process import ProcessFailed, call_in_environment
from ggml_flashrt.host.rig import Rig

DECLINES_ON = {"GGML_FLASHRT_DEBUG": "1"}
DECLINE_LINE = re.compile(r"^frt-decline (\w+) at .*?: (.+)$", re.MULTILINE)
# With the first the overlay is not started, and with the second the host keeps windows out of its forked streams.
HOST_SWITCHES = ("GGML_CUDA_DISABLE_FUSION", "GGML_CUDA_GRAPH_OPT")


@dataclass(frozen=True)
class Promise:
    """For one batch."""

    windows: list[str] = field(default_factory=list)
    stages: dict[str, str] = field(default_factory=dict)  # the window of each stage
    shares: dict[str, float] = field(default_factory=dict)  # of a token's weight bytes, in each window that matched

    def withdrawn(self, fired: Collection[str], declines: Mapping[str, str]) -> dict[str, str]:
        """The windows that did not fire because the same matchers declined them on the GPU, with their reasons."""
        silent = ((window, self.stages.get(window, window)) for window in self.windows if window not in fired)
        return {window: declines[matcher] for window, matcher in silent if matcher in declines}

    def share(self, fired: Collection[str]) -> float:
        return sum(share for window, share in self.shares.items() if window in fired)


def read_declines(log: str) -> dict[str, str]:
    """A reason for each window that declined in a run with DECLINES_ON."""
    return dict(DECLINE_LINE.findall(log))


def promises(
    rig: Rig, model: Path, batches: Sequence[Batch], switches: Mapping[str, str], cache: KvCache = F16_CACHE
) -> list[Promise]:
    """Ask the matchers about each batch, under the rig's settings and `switches`. With no GPU they promise nothing."""
    gpu, variables = target_gpu(), rig.variables()
    is_too_old = installed_gpus() and not gpu
    if not rig.builds.devices or is_too_old:
        return [Promise() for _ in batches]
    matchings = match_apart(rig, model, gpu or H100, batches, switches, cache)
    if any(variables.get(name, "0") != "0" for name in HOST_SWITCHES):
        return [Promise(shares=window_shares(matching)) for matching in matchings]
    devices = len(rig.builds.devices)
    return [_promise(matching, tokens, devices) for matching, (tokens, _) in zip(matchings, batches, strict=True)]


def match_apart(
    rig: Rig, model: Path, gpu: Gpu, batches: Sequence[Batch], switches: Mapping[str, str], cache: KvCache
) -> list[Matching]:
    """`match_batches` in a process of its own, which leaves the GPU alone."""
    environment = rig.environment(rig.builds.flashrt, {**switches, "CUDA_VISIBLE_DEVICES": ""})
    try:
        return call_in_environment(environment, partial(match_batches, rig.builds, model, gpu, batches, cache)).result
    except ProcessFailed as failure:
        rig.show(failure.log)
        raise UserError(f"the matchers could not read the model: {failure}.") from failure


def _promise(matching: Matching, tokens: int, devices: int) -> Promise:
    counts: Counter[str] = Counter()
    starts: dict[int, str] = {}
    stages = {}
    for match in matching.matches:
        if (window := starts.setdefault(match.first, match.window)) != match.window:
            stages[match.window] = window
        nodes = [matching.nodes[index] for index in match.span]
        # Attention, and a batch's products, have stock's bits only for some of the ways in which stock tiles them.
        if not any(node.op == "FLASH_ATTN_EXT" or (tokens > 1 and node.weight_bytes) for node in nodes):
            counts[match.window] += 1
    # The graph is cut between two GPUs, and each cut may fall inside one window.
    windows = [window for window, count in counts.items() if count >= devices]
    return Promise(windows, stages, window_shares(matching))
