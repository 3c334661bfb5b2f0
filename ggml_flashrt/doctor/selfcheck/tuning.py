"""Deciding from timings what is slower than stock, for each range of tokens."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median, quantiles

# Names in the overlay's list, beside those of windows.
OVERLAP = "overlap"
ALL = "all"
LEAST_LOSS = 0.02  # of a step's time; two contexts with the same switches can differ by a part of this
MOST_DUELS = 5


@dataclass(frozen=True)
class Step:
    """A batch that stands for a range of sizes."""

    span: str  # of tokens, as the overlay's list has it
    tokens: int
    rounds: int
    sequences: int = 1


# Stock changes its kernels after 1, 4 and 8 tokens, and the overlay after 128. Those that matter most come first.
STEPS = (
    Step("1-1", 1, 32),
    Step("129-", 512, 8),
    Step("2-4", 4, 24),
    Step("33-128", 64, 16),
    Step("5-8", 8, 24, sequences=8),
    Step("9-32", 16, 16),
)


@dataclass(frozen=True)
class Lap:
    seconds: list[float]  # of each round
    fired: set[str]  # in any lap of the race


@dataclass(frozen=True)
class Timed:
    span: str
    speedup: float  # over stock's kernels, with what stays on
    off: dict[str, float]  # each with the share by which it made the step longer


class OutOfTime(Exception):
    """A race did not start."""


# Runs a step in one fresh context for each list of what is off. They take turns, round by round.
Race = Callable[[Step, Sequence[Sequence[str]]], list[Lap]]


def tune(race: Race, steps: Iterable[Step], windows: Sequence[str]) -> list[Timed]:
    """A result for each step, as far as there is time."""
    results = []
    with suppress(OutOfTime):
        for step in steps:
            results.append(_tune_step(race, step, windows))
    return results


def off_entries(span: str, names: Iterable[str], gpu: int | None = None) -> list[str]:
    return [f"{name}:{span}" + ("" if gpu is None else f"@{gpu}") for name in names]


def _tune_step(race: Race, step: Step, windows: Sequence[str]) -> Timed:
    """Stock takes all the nodes of a window that is off, so each is judged alone, and `ALL` finds many small losses."""
    (best,) = race(step, [[]])
    off: dict[str, float] = {}
    for name in (OVERLAP, *(window for window in windows if window in best.fired), ALL):
        (without,) = race(step, [[*off, name]])
        # Another program may have held up most rounds of one lap, so the quickest count too.
        if max(_ratio(best, without), min(best.seconds) / min(without.seconds)) > 1 + LEAST_LOSS / 2:
            loss, best, without = _confirm(race, step, [*off], name)
            if loss:
                off[name], best = round(loss, 3), without
    return Timed(step.span, round(_ratio(without, best), 2), off)


def _confirm(race: Race, step: Step, off: list[str], name: str) -> tuple[float, Lap, Lap]:
    """The loss to `name`, or 0, and the last laps with and without it.

    The GPU's clock drifts, other programs interrupt, and contexts lie differently in memory. So a loss must show side
    by side in every duel, and in two of them also in three rounds of four.
    """
    clear = 0
    for duel in range(MOST_DUELS):
        order = -1 if duel % 2 else 1
        on, without = race(step, [off, [*off, name]][::order])[::order]
        low, loss, _high = quantiles(
            ours / theirs - 1 for ours, theirs in zip(on.seconds, without.seconds, strict=True)
        )
        if loss < LEAST_LOSS:
            break
        if (clear := clear + (low > 0)) == 2:
            return loss, on, without
    return 0, on, without


def _ratio(one: Lap, other: Lap) -> float:
    return median(one.seconds) / median(other.seconds)
