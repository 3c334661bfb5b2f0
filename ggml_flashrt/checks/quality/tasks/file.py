"""Reading a JSON Lines file of coding tasks, whose keys are those of HumanEval."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggml_flashrt.errors import UserError
from ggml_flashrt.text import read_text_file

MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Task:
    name: str
    place: str  # its file and line
    prompt: str
    test: str
    stop: list[str] | None


def read_tasks(path: Path, fewest: int) -> list[Task]:
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path} is larger than {MOST_BYTES >> 20} MiB; split it.")
    tasks: dict[str, Task] = {}
    for number, line in enumerate(read_text_file(path).split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                task = _read_task(json.loads(line, object_pairs_hook=_unique), number, place)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{place}: {error.msg} (column {error.colno}); write one JSON object a line."
                ) from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{place}: {error}; correct that line.") from error
            if tasks.setdefault(task.name, task) is not task:
                raise UserError(f"{place}: the task_id {task.name!r} appears twice; give each task its own.")
    if len(tasks) < fewest:
        raise UserError(
            f"{path} has {len(tasks)} tasks, too few for any loss to be significant; give {fewest} or more."
        )
    return list(tasks.values())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r} appears twice")
        entries[key] = value
    return entries


def _read_task(entry: Any, number: int, place: str) -> Task:
    if not isinstance(entry, dict):
        raise ValueError("it is not one JSON object")
    for key in ("prompt", "test"):
        if not isinstance(entry.get(key), str) or not entry[key].strip():
            raise ValueError(f"it has no text under the key {key!r}")
    test, name, function, stop = entry["test"], entry.get("task_id"), entry.get("entry_point"), entry.get("stop")
    if function is not None:
        if not isinstance(function, str) or not function.isidentifier():
            raise ValueError("entry_point is not the name of a function")
        test += f"\ncheck({function})\n"
    if stop is not None and not (isinstance(stop, list) and all(isinstance(text, str) and text for text in stop)):
        raise ValueError("stop is not a list of texts")
    try:
        compile(test, "test", "exec")
    except SyntaxError as error:
        raise ValueError(f"its test is not Python: {error}") from error
    return Task(f"line {number}" if name is None else str(name), place, entry["prompt"], test, stop)
