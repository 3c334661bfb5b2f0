"""Throughput as a picture, one panel a table."""

import importlib.util
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ggml_flashrt.bench.runner import Row
from ggml_flashrt.bench.tables import by_table, printable
from ggml_flashrt.files import atomic_output

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
TITLE_CHARACTERS_A_PANEL = 45
# Text is never read as mathematics. An SVG keeps it as text, and has the same bytes each time.
STYLE: dict[Any, Any] = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "ggml-flashrt"}
SVG_METADATA = {"Creator": None, "Date": None}


def can_plot() -> bool:
    """A bundle's machine may lack matplotlib."""
    return importlib.util.find_spec("matplotlib") is not None


def draw_plot(rows: Sequence[Row], title: str, path: Path) -> None:
    with atomic_output(path) as temporary, temporary.open("wb") as file:
        save_plot(rows, file, path.suffix[1:], title)


def save_plot(rows: Sequence[Row], file: IO[bytes], kind: str, title: str = "") -> None:
    # Imported here because it is slow to load, and may be absent.
    from matplotlib import style
    from matplotlib.figure import Figure

    tables = by_table(rows)
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(5 * len(tables), 3.6), layout="constrained")
        if title:
            figure.suptitle(textwrap.fill(printable(title), TITLE_CHARACTERS_A_PANEL * len(tables), max_lines=3))
        for axes, (name, table) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items(), strict=True):
            labels = [f"{row.point.value:,}" for row in table]
            if floors := [row.floor for row in table if row.floor]:
                axes.plot(labels, floors, "_--", color="grey", label="bandwidth floor")
            axes.plot(labels, [row.flashrt.median for row in table], "o-", color="tab:green", label="FlashRT")
            axes.plot(labels, [row.stock.median for row in table], "s-", color="tab:blue", label="stock")
            axes.set(title=name, xlabel=table[0].point.axis, ylabel=table[0].point.unit)
            axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
            axes.grid(alpha=0.3)
            axes.legend()
        figure.savefig(file, format=kind, dpi=120, metadata=SVG_METADATA if kind == "svg" else None)
