"""Versioned YAML files, read into dataclasses. Every complaint names the file and the line."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import yaml

from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output
from ggml_flashrt.text import read_text_file

FORMAT_VERSION = 1
SCALARS = {str: "text", int: "a whole number", float: "a number"}
Document = TypeVar("Document")


def read_document(path: Path, kind: str, shape: type[Document]) -> Document:
    """`shape` nests dataclasses, lists, dicts, `SCALARS`, and `Annotated[str, choices]`."""
    text = read_text_file(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            raise UserError(f"{path} holds only comments; give a {kind} file.")
        entries = _entries(root)
        for key, wanted in _header(kind).items():
            if key not in entries or entries[key][1].value != str(wanted):
                place = entries[key][1] if key in entries else root
                raise _Misread(place, f"this release reads only files with `{key}: {wanted}`", "give such a file")
            root.value.remove(entries[key])
        return _read(root, shape)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = error.note or "mend the YAML there or just above"
        raise UserError(f"{path}, line {line}: {error.problem}; {fix}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}, line {line}: YAML allows no control character; remove it.") from error


def write_document(path: Path, kind: str, document: Any) -> None:
    text = yaml.safe_dump(_header(kind) | asdict(document), sort_keys=False, default_flow_style=None, width=200)
    with atomic_output(path, revises=True) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _header(kind: str) -> dict[str, object]:
    return {"format": f"ggml-flashrt/{kind}", "version": FORMAT_VERSION}


class _Misread(yaml.MarkedYAMLError):
    def __init__(self, node: yaml.Node, problem: str, fix: str) -> None:
        super().__init__(problem=problem, problem_mark=node.start_mark, note=fix)


def _read(node: yaml.Node, shape: Any) -> Any:
    origin, arguments = get_origin(shape), get_args(shape)
    if is_dataclass(shape):
        return _read_record(node, shape)
    if origin is dict:
        return {_read(key, arguments[0]): _read(value, arguments[1]) for key, value in _entries(node).values()}
    if origin is list:
        if not isinstance(node, yaml.SequenceNode):
            raise _Misread(node, "a list belongs here", "write it as [a, b]")
        return [_read(item, arguments[0]) for item in node.value]
    if origin is Annotated:
        if (word := _read(node, str)) not in arguments[1]:
            raise _Misread(node, f"{word!r} is unknown", f"use one of {', '.join(arguments[1])}")
        return word
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
        raise _Misread(node, f"{SCALARS[shape]} belongs here", "give one value")
    try:
        return shape(node.value)
    except ValueError:
        raise _Misread(node, f"{node.value!r} is not {SCALARS[shape]}", "correct it") from None


def _read_record(node: yaml.Node, shape: Any) -> Any:
    entries, types = _entries(node), get_type_hints(shape, include_extras=True)
    for name, (key, _) in entries.items():
        if name not in types:
            raise _Misread(key, f"the key {name!r} is unknown", f"use one of {', '.join(types)}")
    for field in fields(shape):
        if field.name not in entries and field.default is MISSING and field.default_factory is MISSING:
            raise _Misread(node, f"the key {field.name!r} is missing", "add it, or restore the file")
    return shape(**{name: _read(value, types[name]) for name, (_, value) in entries.items()})


def _entries(node: yaml.Node) -> Mapping[str, tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _Misread(node, "keys and values belong here", "write them as `key: value`")
    entries = {}
    for key, value in node.value:
        if (name := _read(key, str)) in entries:
            raise _Misread(key, f"the key {name!r} appears twice", "remove one")
        entries[name] = key, value
    return entries
