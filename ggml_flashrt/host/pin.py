"""The pinned host."""

import tomllib
from dataclasses import dataclass

from ggml_flashrt import layout


@dataclass(frozen=True)
class Pin:
    commit: str
    package: str
    version: str
    sha256: str
    tree: str  # llama.cpp's folder inside the source distribution

    @property
    def stem(self) -> str:
        """The name of the archive without `.tar.gz`, and of the folder in it."""
        return f"{self.package.replace('-', '_')}-{self.version}"


def read_pin() -> Pin:
    return Pin(**tomllib.loads(layout.PIN.read_text(encoding="utf-8-sig")))
