"""The kernel benchmark's runs, verdicts and table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tabulate import tabulate

from ggml_flashrt.bench.kernels.shapes import Shape
from ggml_flashrt.bench.kernels.timing import Timing, time_cublas, time_products
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import AS_IF_TIMED, Rig
from ggml_flashrt.host.stats import STATS_ON, counts_by_context

HEADERS = (
    *("shape", "window", "µs", "TFLOP/s", "TB/s"),
    *("stock µs", "speedup", "cuBLAS µs", "share of cuBLAS"),
    *("error", "stock's error"),
)
LARGEST_CUBLAS_ERROR = 0.01  # BF16 operands and results give about 0.003


@dataclass(frozen=True)
class Row:
    shape: Shape
    windows: list[str]
    flashrt: Timing
    stock: Timing
    cublas: Timing | None

    @property
    def problems(self) -> list[str]:
        checks = {
            "no window took it": bool(self.windows),
            "its error is larger than stock's": self.flashrt.error <= self.stock.error,
            "cuBLAS gave a wrong product": not self.cublas or self.cublas.error <= LARGEST_CUBLAS_ERROR,
        }
        return [f"{self.shape.name}: {problem}" for problem, holds in checks.items() if not holds]


def run_kernels(rig: Rig, shapes: Sequence[Shape]) -> list[Row]:
    stock = call_in_process(rig, rig.builds.stock, partial(time_products, shapes), {}).result
    ours = call_in_process(rig, rig.builds.flashrt, partial(time_products, shapes), STATS_ON | AS_IF_TIMED)
    cublas = call_in_process(rig, rig.builds.stock, partial(time_cublas, shapes), {}).result
    # Each shape has a backend context of its own. With the overlay off, none reports.
    windows = [list(counts) for counts in counts_by_context(ours.log)] or [[] for _ in shapes]
    return [Row(*fields) for fields in zip(shapes, windows, ours.result, stock, cublas, strict=True)]


def format_kernels(rows: Sequence[Row]) -> str:
    table = tabulate(map(_cells, rows), HEADERS, "pipe", disable_numparse=True, stralign="right")
    return "\n".join([table, "", *(problem for row in rows for problem in row.problems)]).rstrip()


def _cells(row: Row) -> tuple[str, ...]:
    seconds = row.flashrt.seconds
    return (
        row.shape.name,
        " ".join(row.windows) or "none",
        f"{seconds * 1e6:,.1f}",
        f"{row.shape.operations / seconds / 1e12:.1f}",
        f"{row.flashrt.moved_bytes / seconds / 1e12:.2f}",
        f"{row.stock.seconds * 1e6:,.1f}",
        f"{row.stock.seconds / seconds:.2f}x",
        f"{row.cublas.seconds * 1e6:,.1f}" if row.cublas else "",
        f"{row.cublas.seconds / seconds:.0%}" if row.cublas else "",
        f"{row.flashrt.error:.1e}",
        f"{row.stock.error:.1e}",
    )
