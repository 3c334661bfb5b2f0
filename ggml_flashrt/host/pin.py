"""The pinned host."""

import tomllib
from dataclasses import dataclass, fields

from ggml_flashrt import layout
from ggml_flashrt.errors import UserError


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
    try:
        values = tomllib.loads(layout.PIN.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{layout.PIN} is not TOML in UTF-8 ({error}); correct it.") from error
    keys = [field.name for field in fields(Pin)]
    for key in (*values, *keys):
        if key not in keys or not isinstance(values.get(key), str):
            raise UserError(f"{layout.PIN} has a wrong or missing {key!r}; give {', '.join(keys)}, each in quotes.")
    return Pin(**values)
