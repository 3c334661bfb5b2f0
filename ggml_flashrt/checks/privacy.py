"""Taking out of a result what would tell a stranger about its machine and its user."""

import getpass
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(r"TOKEN\b|KEY|SECRET|PASSW|PROXY", re.IGNORECASE)
# A URL, an IPv4 address, or the serial number of a GPU.
ADDRESS = re.compile(r"\w+://[^\s'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+)?|\b(?:GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*")
HOST_AND_PORT = re.compile(r"[\w.\[\]:-]+:\d+\b")  # in a message this is as likely a file and a line
WORD_WITH_SLASH = re.compile(r"[^\s'\"`()<>,:;=]*/[^\s'\"`()<>,:;]*")
FRACTION = re.compile(r"\d+/\d+\.?|\w*/\w\.?")  # 3/4, tok/s


class Privacy:
    """`files` are those that the result is about. Their folders are cut whole, even with spaces in their names."""

    def __init__(self, files: Iterable[Path]) -> None:
        paths = [form for file in files for form in (file, file.absolute(), file.resolve())]
        folders = {*(path.parent for path in paths), cache_dir(), layout.PROJECT, Path.cwd(), Path.home()}
        self._folders = _any_of(f"{folder}/" for folder in folders if folder.name)
        host = socket.gethostname()
        names = [host, host.partition(".")[0], Path.home().name]
        with suppress(KeyError, OSError):  # a container's user may have no name
            names.append(getpass.getuser())
        self._names = re.compile(rf"(?<![^\W_])(?:{_any_of(names)})(?![^\W_])", re.IGNORECASE)

    def text(self, text: str) -> str:
        """With each path cut to its last name."""
        text = re.sub(self._folders, "/", ADDRESS.sub(HIDDEN, text))
        text = WORD_WITH_SLASH.sub(lambda word: word[0] if FRACTION.fullmatch(word[0]) else Path(word[0]).name, text)
        return self._names.sub(HIDDEN, text)

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: HIDDEN if SECRET_NAME.search(name) else self._value(value) for name, value in variables.items()}

    def _value(self, value: str) -> str:
        parts = re.split("([,:])", HOST_AND_PORT.sub(HIDDEN, ADDRESS.sub(HIDDEN, value)))
        return self.text("".join(Path(part).name if "/" in part else part for part in parts))


def _any_of(words: Iterable[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True)))
