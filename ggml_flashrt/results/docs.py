"""The parts of the README and the docs that are generated from result files."""

import hashlib
import io
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

from tabulate import tabulate

from ggml_flashrt.bench.kernels.table import format_kernels
from ggml_flashrt.bench.plot import save_plot
from ggml_flashrt.bench.runner import Row
from ggml_flashrt.bench.tables import cells, format_tables, headers, printable
from ggml_flashrt.errors import UserError
from ggml_flashrt.results.gains import format_gains, gain_cells, read_gain
from ggml_flashrt.results.stored import AnyRow, Stored, read_kernels, read_speeds
from ggml_flashrt.text import read_text_file

RESULTS = Path("qualification/results")
PLOT = Path("docs/speed.svg")
OPENING = "<!-- results:"
CLOSING = "<!-- end of results -->"
# A block that lacks its end must not swallow the text up to the next block's.
BLOCK = re.compile(rf"^{OPENING}([^\n]*)(?:\n(?:(?!{OPENING})[^\n]*\n)*?({CLOSING}))?", re.MULTILINE)
KINDS = ("tables", "headline", "plot", "kernels", "gains")
MARKUP = re.compile(r"[\\`*_\[\]<>&|$~#]")


@dataclass
class Regenerated:
    stale: dict[Path, bytes] = field(default_factory=dict)  # the files that must change, and their new content
    overlays: dict[str, str] = field(default_factory=dict)  # the hash in each result file that is in use
    has_plot: bool = False


def regenerate(project: Path) -> Regenerated:
    """Work out every block of the project's pages. Nothing is written."""
    regenerated = Regenerated()
    for page in (project / "README.md", *sorted(project.glob("docs/*.md"))):
        old = read_text_file(page)
        new = old
        for block in reversed(list(BLOCK.finditer(old))):
            try:
                body = _generate(block, project, page, regenerated)
            except UserError as error:
                line = old.count("\n", 0, block.start()) + 1
                raise UserError(f"{page}, line {line}: {error.message}") from error
            new = f"{new[: block.end(1)]}\n\n{body}\n\n{new[block.start(2) :]}"
        if new != old:
            regenerated.stale[page] = new.encode()
    return regenerated


def _generate(block: re.Match[str], project: Path, page: Path, regenerated: Regenerated) -> str:
    if not block[2]:
        raise UserError(f"the block has no end; add the line {CLOSING}.")
    kind, names, patterns = _read_marker(block[1])
    if kind == "gains":
        return _gains(project, names, patterns, regenerated)
    if kind == "kernels":
        kernels = _gather(read_kernels, project, names, regenerated)
        return f"{format_kernels(_choose(kernels.rows, patterns, attrgetter('shape.name')))}\n\n{_caption(kernels)}"
    speeds = _gather(read_speeds, project, names, regenerated)
    rows = _choose(speeds.rows, patterns, _label)
    if kind == "tables":
        commands = "\n".join(speeds.commands)
        return f"{format_tables(rows, speeds.bandwidth)}\n\n{_caption(speeds)}\n\n```sh\n{commands}\n```"
    if kind == "headline":
        table = [(_label(row), *cells(row)[1:4]) for row in rows]
        alignment = ("left", "right", "right", "right")
        text = tabulate(table, ("work", *headers(rows)[:3]), "pipe", disable_numparse=True, colalign=alignment)
        return f"{text}\n\n{_caption(speeds)}"
    return _plot(speeds.subject, rows, project, page, regenerated)


def _read_marker(text: str) -> tuple[str, list[str], list[str]]:
    """The block's kind, its files and its globs."""
    try:
        kind, name, *words, end = shlex.split(text)
    except ValueError:
        kind = end = ""
    if kind not in KINDS or end != "-->":
        raise UserError(f'the marker is malformed; write {OPENING} {"|".join(KINDS)} FILE... ["ROWS"...] -->.')
    more_names = list(takewhile(lambda word: word.endswith(".json"), words))
    return kind, [name, *more_names], words[len(more_names) :]


def _gather(
    read: Callable[[Path], Stored[AnyRow]], project: Path, names: list[str], regenerated: Regenerated
) -> Stored[AnyRow]:
    """The files as one result. They share a caption, so they must agree in all that it says."""
    results = {name: read(project / RESULTS / name) for name in names}
    first = results[names[0]]
    for name, result in results.items():
        if (result.subject, result.setup) != (first.subject, first.setup):
            raise UserError(f"{name} has another model or setup than {names[0]}; give it a block of its own.")
        regenerated.overlays[name] = result.overlay_sha256
    return replace(
        first,
        commands=[command for result in results.values() for command in result.commands],
        bandwidth=next((result.bandwidth for result in results.values() if result.bandwidth), None),
        rows=[row for result in results.values() for row in result.rows],
    )


def _gains(project: Path, names: list[str], patterns: list[str], regenerated: Regenerated) -> str:
    """A name may be a glob. The models and overlays may differ, and all else that the caption says must agree."""
    folder = project / RESULTS
    paths = [path for name in names for path in sorted(folder.glob(name)) or [folder / name]]
    results = {str(path.relative_to(folder)): read_gain(path) for path in paths}
    setups = {name: f"{it.rows[0].gpu}: {', '.join(it.platform + it.variables)}" for name, it in results.items()}
    first, *others = results
    if odd := [name for name in others if setups[name] != setups[first]]:
        raise UserError(f"{odd[0]} has another GPU or setup than {first}; give it a block of its own.")
    regenerated.overlays |= {name: result.overlay_sha256 for name, result in results.items()}
    chosen = _choose(list(results.values()), patterns, lambda result: result.rows[0].name)
    weights = ", with random weights," if all(result.rows[0].random_weights for result in chosen) else ""
    table = format_gains([[_text(cell) for cell in (*gain_cells(it.rows[0]), it.overlay)] for it in chosen])
    return f"{table}\n\n{_text(f'Measured against stock on the same file{weights} on {setups[first]}.')}"


def _caption(result: Stored[AnyRow]) -> str:
    return _text(f"Measured with {result.subject}: {result.setup}.")


def _plot(subject: str, rows: list[Row], project: Path, page: Path, regenerated: Regenerated) -> str:
    if regenerated.has_plot:
        raise UserError(f"there is room for one plot, {PLOT}; remove this block or the other.")
    regenerated.has_plot, picture = True, project / PLOT
    # A picture's bytes vary with matplotlib's version, so it is up to date when it ends with the hash of its data.
    stamp = f"<!-- {hashlib.sha256(repr((subject, rows)).encode()).hexdigest()} -->"
    if not (picture.exists() and picture.read_bytes().rstrip().endswith(stamp.encode())):
        content = io.BytesIO()
        save_plot(rows, content, "svg", subject)
        regenerated.stale[picture] = content.getvalue() + f"{stamp}\n".encode()
    return f"![Tokens a second of {_text(subject)}]({os.path.relpath(picture, page.parent)})"


def _choose(rows: list[AnyRow], patterns: list[str], label: Callable[[AnyRow], str]) -> list[AnyRow]:
    chosen = []
    for pattern in patterns or ["*"]:
        matches = [row for row in rows if fnmatchcase(label(row), pattern)]
        if not matches:
            raise UserError(f"no row matches {pattern!r}; choose from {'; '.join(map(label, rows))}.")
        chosen += [row for row in matches if row not in chosen]
    return chosen


def _label(row: Row) -> str:
    return f"{row.point.table}, {row.point.axis} {row.point.value:,}"


def _text(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", printable(text))
