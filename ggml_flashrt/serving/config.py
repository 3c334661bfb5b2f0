"""llama.cpp's config.ini, read by the host's grammar, which is not configparser's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import CONFIG, CONFIG_HOME, SYSTEM_CONFIG_HOME

SYSTEM_CONFIG = SYSTEM_CONFIG_HOME / CONFIG
SECTIONS = ("*", "default")  # those that apply to every program, the weaker first
LINE = re.compile(
    r"(?:\[[ \t]*(?P<section>[^]]+)\]|(?P<key>[A-Za-z_][\w.-]*)[ \t]*=[ \t]*(?P<value>[^;#]*))?[ \t]*(?:[;#].*)?",
    re.ASCII,
)


def config_files(environment: Mapping[str, str]) -> list[Path]:
    """Those that exist, the weaker first."""
    folder = environment.get(CONFIG_HOME) or Path(environment.get("HOME") or Path.home(), ".config")
    # Unlike Path.exists, this takes a folder that may not be entered for an empty one, as the host does.
    return list(filter(os.path.exists, (SYSTEM_CONFIG, Path(folder, CONFIG))))


def read_config(path: Path) -> list[tuple[str, str]]:
    """The keys and values that apply, the weaker first."""
    sections: dict[str, dict[str, str]] = {}
    entries = sections["default"] = {}
    for number, line in enumerate(map(os.fsdecode, path.read_bytes().splitlines()), 1):
        if not (found := LINE.fullmatch(line)):
            raise UserError(
                f"{path}, line {number}: llama.cpp cannot read {line[:60]!r}; write `key = value` or `[section]` "
                "with no indent, in UTF-8 with no byte order mark."
            )
        if found["section"]:
            entries = sections[found["section"]] = {}
        elif found["key"]:
            entries[found["key"]] = found["value"].rstrip(" \t")
    return [entry for name in SECTIONS for entry in sorted(sections.get(name, {}).items())]
