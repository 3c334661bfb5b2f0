"""Reading back the speeds that `compare` and the throughput check wrote with --json."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggml_flashrt.bench.runner import Row, Speed
from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.bench.tables import printable
from ggml_flashrt.checks.report import FORMAT_VERSION
from ggml_flashrt.checks.text import read_text_file
from ggml_flashrt.errors import UserError

FORMATS = ("ggml-flashrt/compare", "ggml-flashrt/throughput")
PROVENANCE = ("gpus", "driver", "cuda", "host", "overlay_sha256")
PLAIN_WORDS = re.compile(r"[A-Za-z0-9, ]+")


@dataclass(frozen=True)
class StoredSpeeds:
    subject: str  # the model and the GPU
    setup: str
    overlay_sha256: str
    commands: list[str]
    bandwidth: float | None
    rows: list[Row]


def read_speeds(path: Path) -> StoredSpeeds:
    try:
        report = json.loads(read_text_file(path))
        if report["format"] not in FORMATS or report["version"] != FORMAT_VERSION:
            raise UserError(f"{path} is not version {FORMAT_VERSION} of {' or '.join(FORMATS)}; name such a result.")
        if not report.get("passed", True) or not report["rows"]:
            raise UserError(f"{path} is from a run that failed or timed nothing; measure again on a GPU.")
        if unknown := [key for key in PROVENANCE if not report[key]]:
            raise UserError(f"{path} does not name its {unknown[0]}; measure with builds from `ggml-flashrt build`.")
        model = f"{report['preset']} (random weights)" if report.get("preset") else report["model"]
        setup = [
            f"driver {report['driver']}",
            f"CUDA {report['cuda']}",
            f"llama.cpp {report['host']}",
            f"overlay {report['overlay_sha256'][:12]}",
            *(f"{name}={value}" for name, value in dict(report["variables"]).items()),
        ]
        return StoredSpeeds(
            f"{model} on {' and '.join(report['gpus'])}",
            ", ".join(setup),
            report["overlay_sha256"],
            [printable(shlex.join(command)) for command in report["commands"]],
            None if report["bandwidth"] is None else _positive(report["bandwidth"]),
            [_read_row(row) for row in report["rows"]],
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged ({cause}); copy it again.") from error


def _read_row(row: dict[str, Any]) -> Row:
    """Medians, spreads and the speedup are worked out again from the runs."""
    point = Point(**row["point"])
    if not PLAIN_WORDS.fullmatch(f"{point.table}, {point.axis}") or not isinstance(point.value, int):
        raise ValueError(f"no sweep has the point {row['point']}")
    stock, flashrt = (Speed.of([_positive(run) for run in row[build]["runs"]]) for build in ("stock", "flashrt"))
    floor = None if row["floor"] is None else _positive(row["floor"])
    return Row(point, stock, flashrt, flashrt.median / stock.median, floor)


def _positive(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)
