"""No command writes over one of its inputs, under any name.

Options and readers note the files that they use, and writers ask here. The notes last for one command; outside a
command there are none.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import click

from ggml_flashrt.errors import UserError

READER = "an input"
_FIRST_SHARD = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class _Use:
    user: str  # an option, or READER
    path: Path


@dataclass(frozen=True)
class _Notes:
    inputs: list[_Use] = field(default_factory=list)  # with every file that an option names
    outputs: list[_Use] = field(default_factory=list)


def note_input(path: Path, user: str = READER) -> None:
    """With the first shard of a model come the others."""
    paths = [path]
    if shards := _FIRST_SHARD.fullmatch(path.name):
        names = (f"{shards[1]}-{number:05}-of-{shards[2]}.gguf" for number in range(2, int(shards[2]) + 1))
        paths += map(path.with_name, names)
    notes = _notes()
    for each in paths:
        notes.inputs.append(_Use(user, each))
        for output in notes.outputs:
            _require_apart(output, notes.inputs[-1])


def note_output(path: Path, user: str) -> None:
    """From now on no other option may name this file, and no reader may read it."""
    notes, output = _notes(), _Use(user, path)
    for other in notes.inputs + notes.outputs:
        _require_apart(output, other)
    notes.outputs.append(output)


def require_no_input(path: Path) -> None:
    """For a writer, which does not know its option: one option may have named the file, but not two."""
    users = {use.user for use in _notes().inputs if _same_file(use.path, path)}
    if READER in users or len(users) > 1:
        raise UserError(f"{path} is also an input, which would be lost; give another name for the output.")


def _notes() -> _Notes:
    context = click.get_current_context(silent=True)
    return context.meta.setdefault(__name__, _Notes()) if context else _Notes()


def _require_apart(output: _Use, other: _Use) -> None:
    if output.user != other.user and _same_file(output.path, other.path):
        source = READER if other.user == READER else f"the file of {other.user}"
        raise UserError(f"{output.user} would write over {other.path}, {source}; give each a file of its own.")


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:  # an output need not exist yet
        return os.path.realpath(one) == os.path.realpath(other)
