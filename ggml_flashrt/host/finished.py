"""The record of a finished cache entry, by which a command finds its builds with no lock, CMake or compiler."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from ggml_flashrt.files import atomic_output
from ggml_flashrt.host.builds import Targets

FILE = "finished.json"
VERSION = 1
INSTRUCTION_SETS = re.compile(r"\b(?:sse|ssse|avx|amx|fma|f16c|bmi|gfni|asimd|sve|sme|i8mm|bf16)\w*")


@dataclass(frozen=True)
class Finished:
    sources: str  # a digest of all that was compiled, and of the user's options
    toolkit: str | None
    instructions: list[str]  # those that the CPU must have; none in a portable build
    portable: bool
    stock: list[str]  # the targets of each build
    flashrt: list[str]
    files: list[str]

    @property
    def targets(self) -> Targets:
        return Targets(tuple(self.stock), tuple(self.flashrt))

    def runs_here(self, root: Path) -> bool:
        needed = [*self.files, *filter(None, [self.toolkit])]
        return all((root / name).exists() for name in needed) and set(self.instructions) <= set(cpu_instructions())


def cpu_instructions() -> list[str]:
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return sorted(set(INSTRUCTION_SETS.findall(first_core)))


def read_finished(root: Path) -> Finished | None:
    """None without a whole record of this version. The next build writes one."""
    try:
        record = json.loads((root / FILE).read_bytes())
        return Finished(**record["entry"]) if record["version"] == VERSION else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def write_finished(root: Path, finished: Finished) -> None:
    with atomic_output(root / FILE) as temporary:
        temporary.write_text(json.dumps({"version": VERSION, "entry": asdict(finished)}, indent=2) + "\n")
