"""What one attempt showed."""

from dataclasses import dataclass, field


class CouldNotRun(Exception):
    """Something other than FlashRT is in the way, so there is no verdict."""


@dataclass(frozen=True)
class Outcome:
    fault: str | None = None
    culprit: str | None = None  # where the fault itself names a window
    checked: set[str] = field(default_factory=set)
    unreadable: str | None = None  # why the log allows no verdict
