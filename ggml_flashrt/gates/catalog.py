"""The structure catalog: one structure for each row of the overlay's window table."""

from collections.abc import Sequence

from tabulate import tabulate

from ggml_flashrt.host.probe import Window


def opt_in_switches(catalog: Sequence[Window]) -> dict[str, str]:
    """The variables that turn the approximate structures on."""
    return {f"FRT_{window.name.upper()}": "1" for window in catalog if window.level == "approximate"}


def format_catalog(catalog: Sequence[Window]) -> str:
    rows = [(window.name, window.version, window.level, window.summary) for window in catalog]
    return tabulate(rows, headers=("structure", "version", "level", "covers"))
