"""What `compare` found, and its verdict in plain words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ggml_flashrt.bench.runner import Row
from ggml_flashrt.checks.identity.verdict import CaseResult

LEAST_GAIN = 1.03  # separate runs of one build differ by about this much


@dataclass
class Comparison:
    model: str
    cases: list[CaseResult]
    bandwidth: float | None
    commands: list[list[str]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    note: str | None = None  # why there are no speeds, or what qualifies them
    error: str | None = None  # what stopped a benchmark
    against: str | None = None  # the other file, on which stock was timed

    @property
    def identical(self) -> bool:
        return not any(case.problems for case in self.cases)

    @property
    def windows_ran(self) -> bool:
        return any(case.fired for case in self.cases)

    @property
    def weight_share(self) -> float:
        """The share of a token's weight bytes that windows took."""
        return next((result.weight_share for result in self.cases if result.case.step == 1), 0.0)

    def verdict(self) -> Iterator[tuple[str, str]]:
        """Labelled lines."""
        yield "output", self._output()
        yield "windows", f"took {self.weight_share:.0%} of the weight bytes that a token reads"
        rows = headline_rows(self.rows)
        for work, row in rows.items():
            yield work, describe_gain(row)
        if not rows:
            yield "speed", "not measured"
        elif not self.error and not any(map(gains, self.rows)):
            yield "speed", "FlashRT brings no gain for this model on this GPU"
        if self.against:
            yield "against", f"stock was timed on {self.against}; the quality of the two files was not compared"

    def _output(self) -> str:
        positions = sum(result.case.positions for result in self.cases)
        equal = sum(result.equal_positions for result in self.cases)
        if equal < positions:
            return f"WRONG: only {equal:,} of {positions:,} positions have stock's bits"
        right = f"all {positions:,} positions have the bits of stock on the same file"
        return f"right: {right}" if self.identical else f"NOT PROVEN: {right}, but the check failed as said above"


def headline_rows(rows: Sequence[Row]) -> dict[str, Row]:
    """The first row of one token, the last of several sequences, and the first of prefill."""
    lone = [row for row in rows if row.point.tokens == 1]
    batched = [row for row in rows if row.point.is_decode and row.point.tokens > 1]
    prefill = [row for row in rows if not row.point.is_decode]
    return {_work(row): row for row in (*lone[:1], *batched[-1:], *prefill[:1])}


def _work(row: Row) -> str:
    if not row.point.is_decode:
        return "prefill"
    return f"{row.point.tokens} sequences" if row.point.tokens > 1 else "one token"


def gains(row: Row) -> bool:
    return row.speedup >= LEAST_GAIN and min(row.flashrt.runs) > max(row.stock.runs)


def describe_gain(row: Row) -> str:
    speeds = f"{row.speedup:.2f}x, from {row.stock.median:,.1f} to {row.flashrt.median:,.1f} tok/s"
    if gains(row):
        return speeds
    if row.speedup >= LEAST_GAIN:
        return f"no sure gain, as the runs overlap: {speeds}"
    return f"{'slower' if row.speedup <= 1 / LEAST_GAIN else 'no gain'}: {speeds}"
