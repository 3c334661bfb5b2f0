"""Judging three legs: are their answers right, and does the gain exceed the machine's drift?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from ggml_flashrt.bench.served.client import Reply, Run
from ggml_flashrt.bench.served.legs import LegResult
from ggml_flashrt.bench.served.loads import Load
from ggml_flashrt.host.rig import Rig

RATE, TIME, ROUNDS, SHARE = "tok/s", "ms", "a second", "%"
LEAST_REPEATS_ACCEPTED = 90  # percent; the drafter's hash table may lose an n-gram


@dataclass(frozen=True)
class Figure:
    metric: str
    unit: str
    legs: list[float]
    speedup: float | None = None
    verdict: str | None = None


@dataclass(frozen=True)
class LoadResult:
    load: Load
    figures: list[Figure]
    equal_tokens: int | None  # requests with the same tokens in all legs; None where timing decides the batches


def is_exact(rig: Rig) -> bool:
    """Whether every logit must have stock's bits."""
    on = {name for name, value in rig.settings.items() if value not in ("", "0")}
    return not rig.builds.devices or ("GGML_FLASHRT_NO_BATCHED" in on and "FRT_ATTNDEC" not in on)


def find_problems(results: Sequence[LegResult], exact: bool) -> Iterator[str]:
    for load in results[0].runs:
        for number, result in enumerate(results, 1):
            replies = result.runs[load].replies
            for field, wanted in (("prompt_n", load.length), ("predicted_n", load.generated)):
                if wrong := {getattr(reply, field) for reply in replies} - {wanted}:
                    yield f"{load}: leg {number} ({result.leg.name}) reported {field} {min(wrong)}, not {wanted}"
            if load.drafter and not all(reply.drafted for reply in replies):
                yield f"{load}: leg {number} ({result.leg.name}) answered a request with no draft"
            elif load.repeating and _accepted_percent(replies) < LEAST_REPEATS_ACCEPTED:
                yield f"{load}: leg {number} ({result.leg.name}) rejected drafts of a text that repeats"
        if load.clients == 1:
            # At any level the outer legs are the same program, which must give the same bits on every run.
            compared, which = (results, "the legs") if exact else (results[::2], "the outer legs")
            if unequal := load.requests - _equal_tokens(compared, load):
                yield f"{load}: greedy tokens differ between {which} in {unequal} of {load.requests} requests"


def summarize(results: Sequence[LegResult], load: Load, with_speedup: bool) -> LoadResult:
    measured = [_measure(load, result.runs[load]) for result in results]
    figures = []
    for metric, unit in measured[0]:
        legs = [values[metric, unit] for values in measured]
        judgement = judge(legs, unit, results[1].leg.candidate) if with_speedup and unit != SHARE else ()
        figures.append(Figure(metric, unit, legs, *judgement))
    return LoadResult(load, figures, _equal_tokens(results, load) if load.clients == 1 else None)


def judge(legs: Sequence[float], unit: str, candidate_in_middle: bool) -> tuple[float, str]:
    """The candidate's speedup, from the middle leg and the mean of the outer ones, and what it shows."""
    first, middle, last = legs
    outer = (first + last) / 2
    speedup = middle / outer if (unit != TIME) == candidate_in_middle else outer / middle
    if abs(first - last) >= abs(middle - outer):
        return speedup, "inconclusive"
    return speedup, "faster" if speedup > 1 else "slower"


def _measure(load: Load, run: Run) -> dict[tuple[str, str], float]:
    replies = run.replies
    decode_seconds = median(reply.seconds - reply.first_token_seconds for reply in replies)
    if load.drafter:
        return {
            ("rounds", ROUNDS): median(reply.rounds / (reply.seconds - reply.first_token_seconds) for reply in replies),
            ("drafts accepted", SHARE): _accepted_percent(replies),
            (f"decode with {load.drafter}", RATE): (load.generated - 1) / decode_seconds,
        }
    return {
        ("first token", TIME): 1000 * median(reply.first_token_seconds for reply in replies),
        ("prefill", RATE): median(reply.prefill_rate for reply in replies),
        ("decode", RATE): (load.generated - 1) / decode_seconds,
        ("request", TIME): 1000 * median(reply.seconds for reply in replies),
        ("output", RATE): sum(reply.predicted_n for reply in replies) / run.seconds,
    }


def _accepted_percent(replies: Sequence[Reply]) -> float:
    return 100 * sum(reply.accepted for reply in replies) / max(1, sum(reply.drafted for reply in replies))


def _equal_tokens(results: Sequence[LegResult], load: Load) -> int:
    requests = zip(*(result.runs[load].replies for result in results), strict=True)
    return sum(len({(tuple(reply.tokens), reply.text) for reply in replies}) == 1 for replies in requests)
