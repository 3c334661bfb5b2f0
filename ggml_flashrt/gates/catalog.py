"""The structure catalog: one structure for each row of the overlay's window table."""

from collections.abc import Sequence

from tabulate import tabulate

from ggml_flashrt.host.probe import Window


def opt_in_switches(catalog: Sequence[Window]) -> dict[str, str]:
    """The variables that turn the approximate structures on, but for those in FP8, which need a calibration."""
    approximate = [window.name for window in catalog if window.level == "approximate"]
    return {f"FRT_{name.upper()}": "1" for name in approximate if not name.startswith("f_")}


def format_catalog(catalog: Sequence[Window]) -> str:
    rows = [(window.name, window.version, window.level, window.summary) for window in catalog]
    return tabulate(rows, headers=("structure", "version", "level", "covers"))
