"""What a model may gain on a GPU, from the windows that take it and the nearest measurement. Nothing is run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.bench.floor import floor_speed
from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.doctor.cards import Card
from ggml_flashrt.doctor.coverage import products_left
from ggml_flashrt.host.graph import Matching
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.matching import weight_share
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.outline import layer_count, main_types
from ggml_flashrt.results.gains import WORKS, Gain, read_gain

MEASURED = layout.PROJECT / "qualification" / "results" / "published"
DEEP = 32_768
LEAST_ESTIMATE = 1.05
NEAR_SHARE = 0.1  # a measurement speaks for a model whose share in windows is within this of its own


def read_measured(folder: Path = MEASURED) -> list[Gain]:
    return [gain for path in sorted(folder.glob("*.json")) for gain in read_gain(path).rows]


@dataclass(frozen=True)
class Forecast:
    model: Model
    card: Card
    cache: KvCache
    matching: Matching  # of one token
    prefill: Matching
    with_f16: Sequence[Matching]  # the same two with an F16 cache
    measured: Sequence[Gain]

    def lines(self) -> Iterator[tuple[str, str]]:
        share, prefill = weight_share(self.matching), weight_share(self.prefill)
        yield "share", f"windows take {share:.0%} of the weight bytes that a token reads, and {prefill:.0%} in prefill"
        if self.card.bandwidth:
            limits = f"{self._floor(0):,.0f} tok/s at depth 0, and {self._floor(DEEP):,.0f} at {DEEP:,}"
            yield "floor", f"memory of {self.card.bandwidth / 1e12:.2f} TB/s allows at most {limits}"
        nearest = min(self.measured, key=self._distance, default=None)
        yield "nearest", _describe(nearest) if nearest else "this installation has no measurements"
        yield "estimate", self._estimate(nearest)
        yield from (("advice", advice) for advice in self._advice())

    def _floor(self, depth: int) -> float:
        return floor_speed(self.model, Point("", "", 0, 1, 1, depth), self.card.bandwidth, self.cache)

    def _is_like(self, gain: Gain) -> bool:
        is_near = abs(gain.weight_share - weight_share(self.matching)) <= NEAR_SHARE
        return is_near and gain.architecture == self.model.architecture

    def _distance(self, gain: Gain) -> tuple[object, ...]:
        return (
            not self._is_like(gain),
            gain.architecture != self.model.architecture,
            len(set(gain.types) ^ set(main_types(self.model))),
            gain.cache != self.cache,
            abs(gain.layers - layer_count(self.model)),
            abs(gain.weight_share - weight_share(self.matching)),
        )

    def _estimate(self, nearest: Gain | None) -> str:
        if not self.matching.matches:
            return "no gain at one token, as no window matches"
        row = nearest.rows[WORKS[0]] if nearest else None
        if not (nearest and row and row.floor and self.card.bandwidth and self._is_like(nearest)):
            return "none, as no measured file has this architecture and a like share"
        # A step moves its bytes at this card's pace. What each build spent beyond that stays, layer for layer.
        scale = layer_count(self.model) / nearest.layers
        stock, flashrt = (
            1 / self._floor(row.point.depth) + scale * (1 / speed.median - 1 / row.floor)
            for speed in (row.stock, row.flashrt)
        )
        gain = f"about {stock / flashrt:.1f}x" if stock / flashrt >= LEAST_ESTIMATE else "little or no gain"
        return f"{gain} at one token. This is an estimate, and not a measurement"

    def _advice(self) -> Iterator[str]:
        share = weight_share(self.matching)
        if 0 < self.card.memory_bytes < self.model.file_bytes:
            sizes = f"{self.model.file_bytes / 2**30:.1f} GiB do not fit in {self.card.memory_bytes >> 30}"
            yield f"the file's {sizes}: windows take only what is on a GPU, so expect less"
        costs = ("at one token; choose f16, bf16, q8_0 or q4_0", "in prefill; keep f16 if prompts matter most")
        for ours, plain, cost in zip((self.matching, self.prefill), self.with_f16, costs, strict=True):
            if lost := [window for window in plain.counts() if window not in ours.counts()]:
                yield f"a cache of {self.cache} loses {', '.join(lost)} {cost}"
        if share < 1 - NEAR_SHARE:
            left = products_left(self.matching)
            most = max(left, key=lambda kind: sum(node.weight_bytes for node in left[kind]))
            yield f"most of the bytes that stay with stock are {most}"
        kin = (gain for gain in self.measured if gain.architecture == self.model.architecture)
        if (
            best := max(kin, key=lambda gain: gain.weight_share, default=None)
        ) and best.weight_share > share + NEAR_SHARE:
            like = f"windows take {best.weight_share:.0%} of a file like {best.name} ({', '.join(best.types)})"
            yield f"{like}; `compare -m THAT --against THIS` times it beside yours"
        yield "`compare -m MODEL` measures the gain on your GPU, and checks the output"


def _describe(gain: Gain) -> str:
    speedups = ", ".join(f"{work} {row.speedup:.2f}x" for work, row in gain.rows.items())
    facts = f"{', '.join(gain.types)}; {gain.cache} cache; {gain.weight_share:.0%} in windows"
    return f"{gain.name} ({facts}), measured on {gain.gpu}: {speedups}"
