"""Throughput as a picture, one panel a table."""

from collections.abc import Sequence
from pathlib import Path

from ggml_flashrt.bench.runner import Row
from ggml_flashrt.bench.tables import by_table
from ggml_flashrt.files import atomic_output

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def draw_plot(rows: Sequence[Row], title: str, path: Path) -> None:
    # Imported here because it is slow to load, and a bundle's machine may lack it.
    from matplotlib.figure import Figure

    tables = by_table(rows)
    figure = Figure(figsize=(5 * len(tables), 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, table) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items(), strict=True):
        labels = [f"{row.point.value:,}" for row in table]
        axes.plot(labels, [row.flashrt.median for row in table], "o-", color="tab:green", label="FlashRT")
        axes.plot(labels, [row.stock.median for row in table], "s-", color="tab:blue", label="stock")
        if floors := [row.floor for row in table if row.floor]:
            axes.plot(labels, floors, "_--", color="grey", label="bandwidth floor")
        axes.set(title=name, xlabel=table[0].point.axis, ylabel="tokens a second", ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    with atomic_output(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:], dpi=120)
