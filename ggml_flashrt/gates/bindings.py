"""A binding says, for one model family, what covers each part of the hot path, and how to ask its server."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from ggml_flashrt.documents import read_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.protocols import PROTOCOLS
from ggml_flashrt.models.published import ALL_PRESETS

# The last is one token again, with the approximate structures on.
GRAPHS = ("decode", "batch", "prefill", "approximate")
SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class StockPart:
    reason: str
    # From a glob over "OP name" to the number of such nodes in the preset's graph.
    nodes: dict[str, int] = field(default_factory=dict)
    graphs: list[Annotated[str, GRAPHS]] = field(default_factory=lambda: list(GRAPHS))
    at_most: dict[str, int] = field(default_factory=dict)  # the same, for nodes that windows may come to take


@dataclass(frozen=True)
class Serving:
    protocol: Annotated[str, tuple(PROTOCOLS)]
    flags: str


@dataclass(frozen=True)
class Binding:
    preset: Annotated[str, tuple(ALL_PRESETS)]
    segments: dict[str, list[str]]  # from a part of the hot path to its catalog structures
    stock: dict[str, StockPart]
    e2e: Serving
    optional: list[str] = field(default_factory=list)  # globs over structures that may take nodes, and need not


def read_bindings(folder: Path, families: tuple[str, ...]) -> dict[str, Binding]:
    """The bindings of `families`, or all those in `folder`. A binding's file is named for its family."""
    paths: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix.lower() in SUFFIXES and paths.setdefault(path.stem, path) != path:
            raise UserError(f"{paths[path.stem]} and {path} bind the same family; remove one.")
    if not paths:
        raise UserError(f"{folder} holds no FAMILY.yaml; give --bindings a folder of bindings.")
    for family in families:
        if family not in paths:
            raise UserError(f"{folder} has no {family}.yaml; write that binding, or use one of {', '.join(paths)}.")
    bindings = {family: read_document(paths[family], "binding", Binding) for family in families or paths}
    for family, binding in bindings.items():
        if ALL_PRESETS[binding.preset].family != family:
            raise UserError(f"{paths[family]}: the preset {binding.preset} is no {family} model; name one that is.")
    return bindings
