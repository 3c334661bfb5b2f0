"""What whole files gain: one row for each result of `compare --summary`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from ggml_flashrt.bench.runner import Row
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.results.comparison import headline_rows
from ggml_flashrt.results.stored import Report, Stored, read_report, swept_rows

WORKS = ("one token", "8 sequences", "prefill")
HEADERS = ("file", "weights", "cache", "in windows", "stock tok/s", *WORKS, "share of floor")
ALIGNMENT = (*3 * ["left"], *6 * ["right"], "left")


@dataclass(frozen=True)
class Gain:
    name: str  # the preset's, or the file's
    gpu: str
    architecture: str
    layers: int
    types: list[str]
    cache: KvCache
    weight_share: float
    random_weights: bool
    rows: dict[str, Row]  # for each of the WORKS


def read_gain(path: Path) -> Stored[Gain]:
    def gain(report: Report) -> list[Gain]:
        rows = headline_rows(list(swept_rows(report)))
        name = report["preset"] or Path(report["model"]).stem
        if tuple(rows) != WORKS or report["against"]:
            raise UserError(f"{path} is no summary of one file; measure with `compare --summary`, without --against.")
        if name in ALL_PRESETS and report["layers"] != ALL_PRESETS[name].layers:
            raise UserError(f"{path} is of {name} with {report['layers']} layers; measure the whole preset.")
        types, cache = list(map(str, report["weight_types"])), KvCache(**report["cache"])
        gpu, share = " and ".join(report["gpus"]), float(report["weight_share"])
        shape = str(report["architecture"]), int(report["layers"])
        return [Gain(name, gpu, *shape, types, cache, share, bool(report["random_weights"]), rows)]

    return read_report(path, {"compare": gain})


def gain_cells(gain: Gain) -> list[str]:
    facts = [gain.name, ", ".join(gain.types), str(gain.cache), f"{gain.weight_share:.0%}"]
    lone = gain.rows[WORKS[0]]
    share = f"{lone.flashrt.median / lone.floor:.0%}" if lone.floor else "unknown"
    return [*facts, f"{lone.stock.median:,.0f}", *(f"{gain.rows[work].speedup:.2f}x" for work in WORKS), share]


def format_gains(cells: Sequence[Sequence[str]]) -> str:
    return tabulate(cells, (*HEADERS, "overlay"), "pipe", disable_numparse=True, colalign=ALIGNMENT)
