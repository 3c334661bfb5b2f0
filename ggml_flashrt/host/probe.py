"""The native helper library, libflashrt-probe.so."""

import ctypes
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Window:
    """One row of the overlay's window table."""

    name: str
    level: str
    version: int
    summary: str
    stage: bool = False  # an optional part of the window before it

    @property
    def switch(self) -> str:
        """The variable that turns this window off."""
        return f"GGML_FLASHRT_NO_{self.name.upper()}"


class Probe:
    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.library.frt_fnv1a.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.library.frt_fnv1a.restype = ctypes.c_uint64
        self.library.frt_window_table.restype = ctypes.c_char_p

    def fnv1a(self, values: np.ndarray) -> int:
        """The 64-bit FNV-1a hash of an array's bytes."""
        values = np.ascontiguousarray(values)
        return self.library.frt_fnv1a(values.ctypes.data, values.nbytes)

    def windows(self) -> list[Window]:
        rows = json.loads(self.library.frt_window_table())
        return [Window(row["name"], row["level"], row["version"], row["summary"], row["stage"]) for row in rows]
