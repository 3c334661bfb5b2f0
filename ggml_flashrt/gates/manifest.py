"""The manifest gate: a binding accounts for every node of its family's real graphs, and for nothing else."""

import os
from collections.abc import Iterator, Mapping
from fnmatch import filter as select
from fnmatch import fnmatchcase
from pathlib import Path
from unittest.mock import patch

from ggml_flashrt.checks.preset_model import preset_model
from ggml_flashrt.gates.bindings import GRAPHS, Binding
from ggml_flashrt.gates.catalog import opt_in_switches
from ggml_flashrt.host.binding import load_binding
from ggml_flashrt.host.graph import H100, Matching
from ggml_flashrt.host.matching import match_model
from ggml_flashrt.host.rig import Rig


def check_manifest(rig: Rig, binding: Binding) -> Iterator[str]:
    model = preset_model(binding.preset)
    matchings = [*_match(rig, model, {}), _match(rig, model, opt_in_switches(rig.windows))[0]]
    return check_matchings(rig, binding, dict(zip(GRAPHS, matchings, strict=True)))


def check_matchings(rig: Rig, binding: Binding, matchings: Mapping[str, Matching]) -> Iterator[str]:
    """`matchings` has one for each of the binding's graphs."""
    known = {window.name for window in rig.windows}
    matched = {match.window for matching in matchings.values() for match in matching.matches}
    for segment, structures in binding.segments.items():
        for structure in structures:
            if structure not in known:
                yield f"{segment}: {structure} is not in the catalog"
            elif structure not in matched:
                yield f"{segment}: {structure} never fires"
    yield from (f"optional: {glob} is not in the catalog" for glob in binding.optional if not select(known, glob))
    for graph, matching in matchings.items():
        yield from (f"{graph} graph: {problem}" for problem in _check_graph(binding, graph, matching))


def _match(rig: Rig, model: Path, switches: Mapping[str, str]) -> list[Matching]:
    """One token, a batch and a prefill. The matchers read their switches from this process's environment."""
    load_binding(rig.builds.flashrt)  # first, as it sets a variable that must stay
    with patch.dict(os.environ, rig.environment(rig.builds.flashrt, switches), clear=True):
        return list(match_model(rig.builds, model, H100).values())


def _check_graph(binding: Binding, graph: str, matching: Matching) -> Iterator[str]:
    bound = {structure for structures in binding.segments.values() for structure in structures}
    for structure in matching.counts():
        if structure not in bound and not any(fnmatchcase(structure, glob) for glob in binding.optional):
            yield f"the nodes that {structure} takes are unmapped, as no segment names it"
    left = [f"{node.op} {node.name}" for node in matching.left_to_stock()]
    parts = {name: part for name, part in binding.stock.items() if graph in part.graphs}
    for name, part in parts.items():
        for pattern, count in part.nodes.items():
            if (claimed := _claim(left, pattern, count)) != count:
                yield f"{name}: stock runs {claimed} of `{pattern}`, not {count}"
    for part in parts.values():
        for pattern, most in part.at_most.items():
            _claim(left, pattern, most)
    if left:
        yield f"unmapped nodes: {len(left)}, starting with {', '.join(left[:3])}"


def _claim(nodes: list[str], pattern: str, most: int) -> int:
    """Remove up to `most` matching nodes, and return how many."""
    claimed = [node for node in nodes if fnmatchcase(node, pattern)][:most]
    for node in claimed:
        nodes.remove(node)
    return len(claimed)
