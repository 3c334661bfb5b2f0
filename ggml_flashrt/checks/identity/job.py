"""What the check asks of a worker process, and what it gets back."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ggml_flashrt.checks.identity.cases import Case
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache

CASE_MARK = "frt-identity case "  # starts each case's part of a worker's log


@dataclass(frozen=True)
class Job:
    model: Path
    cases: tuple[Case, ...]
    text: str | None = None  # replaces the built-in text
    stop_at: int | None = None  # end after the batch that has this row of logits, and keep the row
    cache: KvCache = F16_CACHE


@dataclass
class Trace:
    """One case on one build."""

    tokens_hash: int = 0
    hashes: list[int] = field(default_factory=list)
    first_nonfinite: int | None = None
    row: np.ndarray | None = None
    fired: dict[str, int] = field(default_factory=dict)
    error: str | None = None  # why the case did not finish
    flat_rows: int = 0  # in which all logits are equal
    declines: dict[str, str] = field(default_factory=dict)
    requantized: bool = False  # moeffn quantized its input itself, and did not take the router's row

    @property
    def is_constant(self) -> bool:
        """Whether the logits tell no token from another, or no position from another."""
        return self.flat_rows == len(self.hashes) > 0 or len(self.hashes) > len(set(self.hashes)) == 1
