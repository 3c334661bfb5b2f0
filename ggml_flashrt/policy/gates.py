"""The policy's release gates: pins, manifest and action golden."""

import ctypes
import hashlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import click

from ggml_flashrt.documents import read_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.bindings import Binding, Serving, StockPart
from ggml_flashrt.gates.golden import golden_path
from ggml_flashrt.gates.manifest import check_matchings
from ggml_flashrt.host.graph import H100, Matching, empty_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.policy.extra import MissingExtra, extra
from ggml_flashrt.policy.file import ARCHITECTURE, FORMAT_VERSION, open_policy_file
from ggml_flashrt.policy.golden import check_golden, update_golden
from ggml_flashrt.policy.library import Network
from ggml_flashrt.policy.synth import POLICY_PRESETS, preset_policy

FAMILY = ARCHITECTURE
SUBFOLDER = "policy"  # of the bindings and of the goldens
GRAPHS = ("BF16", "NVFP4")
VIEWS, TOKENS = 3, 200


@dataclass(frozen=True)
class Pins:
    interface: int  # of the native library
    file_format: int
    graphs: dict[str, str]  # a hash of each one's operations, their sizes and their order


@dataclass(frozen=True)
class PolicyPart(StockPart):
    graphs: list[Annotated[str, GRAPHS]] = field(default_factory=lambda: list(GRAPHS))


@dataclass(frozen=True)
class PolicyBinding:
    preset: Annotated[str, tuple(POLICY_PRESETS)]
    pins: Pins
    segments: dict[str, list[str]]
    stock: dict[str, PolicyPart]


def policy_gates(
    rig: Rig, bindings: Path, goldens: Path, model: Model | None, *, e2e: bool, update: bool, required: bool
) -> Iterator[tuple[str, Iterator[str]]]:
    """Each gate's name and problems. Unless they are `required`, a gate that cannot run is only reported."""
    path = bindings / SUBFOLDER / f"{FAMILY}.yaml"
    if not required and not path.exists():
        click.echo(f"not run  the gates of {FAMILY}, as there is no {path}")
        return
    binding = read_document(path, "policy-binding", PolicyBinding)
    found, matchings = record_graphs(rig, binding.preset)
    as_language = Binding(binding.preset, binding.segments, dict(binding.stock), Serving("none", "none"))
    offline = {
        "pins": list(_check_pins(binding.pins, found)),
        "manifest": list(check_matchings(rig, as_language, matchings)),
    }
    yield from ((f"{gate} {FAMILY}", iter(problems)) for gate, problems in offline.items())
    if update and any(offline.values()):
        click.echo(f"No golden of {FAMILY} is recorded, and its e2e gate does not run, while another gate is red.")
    elif e2e:
        presets = {f"{binding.preset}-{kind.lower()}": preset_policy(binding.preset, kind) for kind in GRAPHS}
        models = {model.files[0].stem: model.files[0]} if model else presets
        cases = {golden_path(goldens / SUBFOLDER, name, rig): path for name, path in models.items()}
        if (obstacle := _obstacle([] if update else list(cases))) is None:
            yield f"e2e {FAMILY}", _run_e2e(rig, cases, update)
        elif required:
            raise UserError(f"the e2e gate did not run: {obstacle}")
        else:
            click.echo(f"not run  e2e {FAMILY}: {obstacle}")


def record_graphs(rig: Rig, preset: str) -> tuple[Pins, dict[str, Matching]]:
    """What there is to pin, and what the matchers make of each graph on a made-up H100."""
    matchings = {}
    for kind in GRAPHS:
        network = Network(rig.builds.flashrt, preset_policy(preset, kind), threads=1, cpu=True)
        try:
            matchings[kind] = match_nodes(rig, network.nodes(VIEWS, TOKENS))
        finally:
            network.close()
    return Pins(network.version, FORMAT_VERSION, {kind: _digest(it) for kind, it in matchings.items()}), matchings


def match_nodes(rig: Rig, nodes: list[ctypes.c_void_p]) -> Matching:
    """The matchers read their switches from this process's environment."""
    switches = patch.dict(os.environ, rig.environment(rig.builds.flashrt, {}), clear=True)
    with switches, empty_graph(Probe(rig.builds.probe)) as graph:
        for node in nodes:
            graph.add(node)
        graph.spread()
        return graph.match(H100)


def _digest(matching: Matching) -> str:
    nodes = [(node.op, node.size, node.sources) for node in matching.nodes]
    return hashlib.sha256(repr(nodes).encode()).hexdigest()[:16]


def _check_pins(pinned: Pins, found: Pins) -> Iterator[str]:
    for key, value in asdict(found).items():
        if value != getattr(pinned, key):
            yield f"{key}: pinned as {getattr(pinned, key)}, but found {value}"


def _obstacle(goldens: list[Path]) -> str | None:
    for golden in goldens:
        if not golden.exists():
            return f"there is no {golden}; record it with --update-golden."
    try:
        extra("tokenizers"), extra("PIL.Image")
    except MissingExtra as missing:
        return missing.message
    return None


def _run_e2e(rig: Rig, cases: dict[Path, Path], update: bool) -> Iterator[str]:
    for golden, model in cases.items():
        file = open_policy_file(model)
        problems = list(update_golden(rig, file, golden)) if update else []
        yield from problems or check_golden(rig, file, golden)
