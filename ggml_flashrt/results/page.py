"""The outcome of `compare` as one HTML page, which needs no other file and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ggml_flashrt.bench.plot import can_plot, save_plot
from ggml_flashrt.bench.runner import Row
from ggml_flashrt.bench.tables import by_table, cells, describe_floor, headers, printable
from ggml_flashrt.files import atomic_output
from ggml_flashrt.results.comparison import Comparison


def write_page(path: Path, comparison: Comparison, setup: Mapping[str, Any]) -> None:
    """`setup` is the head of the JSON report."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    tables = by_table(comparison.rows)
    page = environment.get_template("page.html").render(
        comparison=comparison,
        setup=setup,
        tables=tables,
        plots={title: _data_url(rows) for title, rows in tables.items() if rows[0].point.is_decode and can_plot()},
        headers=headers(comparison.rows),
        cells=cells,
        floor=describe_floor(comparison.bandwidth) if comparison.bandwidth else None,
    )
    with atomic_output(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _data_url(rows: Sequence[Row]) -> str:
    picture = io.BytesIO()
    save_plot(rows, picture, "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
