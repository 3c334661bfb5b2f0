"""Reading back the figures that the benchmarks wrote with --json."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ggml_flashrt.bench.kernels.shapes import Shape
from ggml_flashrt.bench.kernels.table import Row as KernelRow
from ggml_flashrt.bench.kernels.timing import Timing
from ggml_flashrt.bench.runner import Row, Speed
from ggml_flashrt.bench.served.verdict import RATE, ROUNDS
from ggml_flashrt.bench.sweeps import ROUNDS_TABLE, Point
from ggml_flashrt.bench.tables import describe_model, printable
from ggml_flashrt.checks.report import FORMAT_VERSION
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import LOCATIONS
from ggml_flashrt.text import read_text_file

PROVENANCE = ("gpus", "driver", "cuda", "host", "overlay_sha256")
PLAIN_WORDS = re.compile(r"[A-Za-z0-9_, -]+")
Report = dict[str, Any]
AnyRow = TypeVar("AnyRow")


@dataclass(frozen=True)
class Stored(Generic[AnyRow]):
    subject: str  # the model and the GPU
    platform: tuple[str, ...]  # the driver, the toolkit and the host
    variables: tuple[str, ...]
    overlay_sha256: str
    commands: list[str]
    bandwidth: float | None
    rows: list[AnyRow]

    @property
    def overlay(self) -> str:
        return self.overlay_sha256[:12]

    @property
    def setup(self) -> str:
        return ", ".join([*self.platform, f"overlay {self.overlay}", *self.variables])


def read_speeds(path: Path) -> Stored[Row]:
    return read_report(path, {"compare": swept_rows, "throughput": swept_rows, "served": _served_rows})


def read_kernels(path: Path) -> Stored[KernelRow]:
    return read_report(path, {"kernel-bench": _kernel_rows})


def read_report(path: Path, readers: Mapping[str, Callable[[Report], Iterable[AnyRow]]]) -> Stored[AnyRow]:
    formats = {f"ggml-flashrt/{check}": reader for check, reader in readers.items()}
    try:
        report = json.loads(read_text_file(path))
        if report["format"] not in formats or report["version"] != FORMAT_VERSION:
            raise UserError(f"{path} is not version {FORMAT_VERSION} of {' or '.join(formats)}; name such a result.")
        if report.get("window"):
            raise UserError(f"{path} compares one window with itself, not with stock; measure without --window.")
        sweeps = report.get("sweeps", [])
        rows = list(formats[report["format"]](report))
        if not report.get("passed", True) or any(sweep["problems"] for sweep in sweeps) or not rows:
            raise UserError(f"{path} is from a run that failed or timed nothing; measure again on a GPU.")
        if unknown := [key for key in PROVENANCE if not report[key]]:
            raise UserError(f"{path} does not name its {unknown[0]}; measure with builds from `ggml-flashrt build`.")
        commands = [*report.get("commands", []), *(["llama-server", *sweep["flags"]] for sweep in sweeps)]
        return Stored(
            f"{_model(report)} on {' and '.join(report['gpus'])}",
            (f"driver {report['driver']}", f"CUDA {report['cuda']}", f"llama.cpp {report['host']}"),
            tuple(f"{name}={value}" for name, value in dict(report["variables"]).items() if name not in LOCATIONS),
            report["overlay_sha256"],
            [printable(shlex.join(command)) for command in commands],
            _positive_or_none(report.get("bandwidth")),
            rows,
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged ({cause}); copy it again.") from error


def _model(report: Report) -> str:
    if report["format"].endswith("/kernel-bench"):
        return "random operands"
    preset = report.get("preset")
    name = describe_model(preset or report["model"], bool(preset or report.get("random_weights")))
    return f"{name}, against stock on {report['against']}," if report.get("against") else name


def swept_rows(report: Report) -> Iterator[Row]:
    for row in report["rows"]:
        yield _row(Point(**row["point"]), row["stock"]["runs"], row["flashrt"]["runs"], row["floor"])


def _served_rows(report: Report) -> Iterator[Row]:
    """The rates of each load. The outer legs are stock's two runs."""
    for sweep in report["sweeps"]:
        for result in sweep["loads"]:
            clients, length = result["load"]["clients"], result["load"]["length"]
            by_clients = sweep["name"] == "clients"
            who, axis, value = ("", "clients", clients) if by_clients else (", one client", "prompt", length)
            for figure in result["figures"]:
                if figure["unit"] in (RATE, ROUNDS) and figure["speedup"] is not None:
                    table = f"Served {figure['metric']}"
                    if figure["unit"] == ROUNDS:
                        table = f"{ROUNDS_TABLE} with {result['load']['drafter']}"
                    point = Point(table + who, axis, value, clients, clients, length)
                    first, middle, last = figure["legs"]
                    yield _row(point, [first, last], [middle], None)


def _row(point: Point, stock_runs: list[object], flashrt_runs: list[object], floor: object) -> Row:
    """Medians, spreads and the speedup are worked out again from the runs."""
    if not PLAIN_WORDS.fullmatch(f"{point.table}, {point.axis}") or not isinstance(point.value, int):
        raise ValueError(f"no sweep has the point {point}")
    stock, flashrt = (Speed.of([_positive(run) for run in runs]) for runs in (stock_runs, flashrt_runs))
    return Row(point, stock, flashrt, flashrt.median / stock.median, _positive_or_none(floor))


def _kernel_rows(report: Report) -> Iterator[KernelRow]:
    def timing(values: Report) -> Timing:
        return Timing(_positive(values["seconds"]), _positive(values["error"]), int(values["moved_bytes"]))

    for row in report["rows"]:
        shape = Shape(**row["shape"])
        if not PLAIN_WORDS.fullmatch(" ".join([shape.name, *row["windows"]])):
            raise ValueError(f"no product has the shape {shape.name!r} and the windows {row['windows']}")
        _positive(shape.operations)
        cublas = timing(row["cublas"]) if row["cublas"] else None
        yield KernelRow(shape, row["windows"], timing(row["flashrt"]), timing(row["stock"]), cublas)


def _positive_or_none(value: object) -> float | None:
    return None if value is None else _positive(value)


def _positive(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)
