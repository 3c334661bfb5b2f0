"""What one attempt showed."""

from dataclasses import dataclass, field


class CouldNotRun(Exception):
    """Something other than FlashRT is in the way, so there is no verdict."""


class CannotRun(CouldNotRun):
    """What is in the way will be there the next time too."""


@dataclass(frozen=True)
class Outcome:
    fault: str | None = None
    culprit: str | None = None  # where the fault itself names a window
    checked: set[str] = field(default_factory=set)
    unreadable: str | None = None  # why the log allows no verdict
