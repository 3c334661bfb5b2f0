"""Judging a pair of traces."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

from ggml_flashrt.checks.identity.cases import Case
from ggml_flashrt.checks.identity.diagnosis import Difference
from ggml_flashrt.checks.identity.job import Trace
from ggml_flashrt.host.stats import format_counts


@dataclass
class CaseResult:
    model: str
    case: Case
    tokens_hash: str
    expected: list[str]  # with none, the case checks the fallback to stock's kernels
    fired: dict[str, int]
    equal_positions: int = 0
    first_mismatch: int | None = None  # a position in the sequence
    difference: Difference | None = None
    culprit: str | None = None
    problems: list[str] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # windows that were promised, and why the GPU refused them
    weight_share: float = 0.0  # of a token's weight bytes, in the windows that fired

    @property
    def verdict(self) -> str:
        return "FAIL" if self.problems else "pass" if self.expected else "pass (fallback)"


def judge(model: str, case: Case, expected: list[str], stock: Trace, flashrt: Trace) -> CaseResult:
    result = CaseResult(model, case, f"{stock.tokens_hash:016x}", expected, flashrt.fired)
    if flashrt.error:
        result.problems.append(f"FlashRT did not finish: {flashrt.error}")
        return result
    equal = [ours == theirs for ours, theirs in zip(stock.hashes, flashrt.hashes, strict=True)]
    result.equal_positions = sum(equal)
    if not all(equal):
        result.first_mismatch = case.depth + equal.index(False)
        result.problems.append(f"the logits first differ at position {result.first_mismatch}")
    if stock.tokens_hash != flashrt.tokens_hash:
        result.problems.append("the two builds read different tokens")
    for name, trace in (("stock", stock), ("FlashRT", flashrt)):
        if trace.first_nonfinite is not None:
            result.problems.append(f"{name} has a non-finite logit at position {case.depth + trace.first_nonfinite}")
    if stock.fired:
        result.problems.append("windows fired in the stock build, so it is not stock")
    if silent := [window for window in expected if window not in flashrt.fired]:
        result.problems.append(f"expected windows did not fire: {', '.join(silent)}")
    if flashrt.requantized and "router" in expected:
        result.problems.append("moeffn has act_q8=0: it did not take the quantized row from its router")
    return result


def format_results(results: Sequence[CaseResult]) -> str:
    rows = [
        (
            result.case.name,
            f"{result.equal_positions:,} of {result.case.positions:,}",
            result.verdict,
            format_counts(result.fired),
        )
        for result in results
    ]
    lines = [tabulate(rows, ("case", "positions with stock's bits", "verdict", "windows fired"), "github")]
    for result in results:
        details = [*result.problems, result.difference, result.culprit and f"bisection blames {result.culprit}"]
        details += [f"{window} declined on this GPU: {reason}" for window, reason in result.declined.items()]
        lines += [f"{result.case.name}: {detail}" for detail in details if detail]
    return "\n".join(lines)
