"""The overlay's fire counts."""

import re
from collections import Counter

STATS_ON = {"FRT_STATS": "1"}
STATS_LINE = re.compile(r"frt-stats (\w+) fired=(\d+)")


def fire_counts(log: str) -> dict[str, int]:
    """How often each window fired, over all the backend contexts that reported in `log`."""
    counts: Counter[str] = Counter()
    for window, fired in STATS_LINE.findall(log):
        counts[window] += int(fired)
    return {window: fired for window, fired in counts.items() if fired}


def format_counts(counts: dict[str, int]) -> str:
    return " ".join(f"{window}={fired}" for window, fired in counts.items()) or "none"
