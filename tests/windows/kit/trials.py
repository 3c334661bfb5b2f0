"""What a worker is asked to do, and what it answers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ggml_flashrt.host.stats import fire_counts
from kit.cases import Case

TRIAL_MARK = "frt-trial "  # starts each trial's part of a worker's log
TRACE_VARIABLE = "TRIALS_TRACE_KERNELS"


@dataclass(frozen=True)
class Step:
    """One batch. A token depends only on its sequence's text and its position."""

    sequences: tuple[int, ...]  # of each token
    keep: bool = True  # return the logits


def prompt(tokens, sequence=0, keep=True):
    return Step((sequence,) * tokens, keep)


def across(sequences, tokens_each=1, keep=True):
    return Step(tuple(sequence for sequence in sequences for _ in range(tokens_each)), keep)


@dataclass(frozen=True)
class Trial:
    """Steps in a context of their own."""

    name: str
    case: Case
    steps: list[Step]
    texts: dict[int, int] = field(default_factory=dict)  # a sequence's seed, where that is not its number


@dataclass(frozen=True)
class Job:
    build: Path
    trials: list[tuple[Trial, Path]]  # each with its model


@dataclass
class Outcome:
    rows: np.ndarray | None = None  # of all steps that keep them
    digest: int = 0  # of what an evaluation callback read
    log: str = ""
    crash: str | None = None
    kernels: set[str] = field(default_factory=set)  # that it launched, with TRACE_VARIABLE set

    @property
    def fired(self):
        return fire_counts(self.log)
