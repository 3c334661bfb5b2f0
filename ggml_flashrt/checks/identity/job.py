"""What the check asks of a worker process, and what it gets back."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ggml_flashrt.checks.identity.cases import Case

CASE_MARK = "frt-identity case "  # starts each case's part of a worker's log


@dataclass(frozen=True)
class Job:
    model: Path
    cases: tuple[Case, ...]
    text: str | None = None  # replaces the built-in text
    stop_at: int | None = None  # end after the batch that has this row of logits, and keep the row


@dataclass
class Trace:
    """One case on one build."""

    tokens_hash: int = 0
    hashes: list[int] = field(default_factory=list)
    first_nonfinite: int | None = None
    row: np.ndarray | None = None
    fired: dict[str, int] = field(default_factory=dict)
    error: str | None = None  # why the case did not finish
