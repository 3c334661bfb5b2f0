"""The overlay's fire counts."""

import re
from collections import Counter

STATS_ON = {"FRT_STATS": "1"}
STATS_LINE = re.compile(r"frt-stats (\w+) fired=(\d+)")
REPORT_END = "frt-scratch "


def fire_counts(log: str) -> dict[str, int]:
    """How often each window fired, over all the backend contexts that reported in `log`."""
    counts: Counter[str] = Counter()
    for window, fired in STATS_LINE.findall(log):
        counts[window] += int(fired)
    return {window: fired for window, fired in counts.items() if fired}


def counts_by_context(log: str) -> list[dict[str, int]]:
    """The counts of each backend context, in the order in which they were freed."""
    return [fire_counts(report) for report in log.split(REPORT_END)[:-1]]


def format_counts(counts: dict[str, int]) -> str:
    return " ".join(f"{window}={fired}" for window, fired in counts.items()) or "none"
