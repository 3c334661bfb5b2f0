"""What a result was measured on. A build records its own origin, so the record follows it to another machine."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.driver import driver_version
from ggml_flashrt.host.mirror import list_files

ORIGIN_FILE = "flashrt-origin.json"
ORIGIN_VERSION = 1
SOURCE_SUFFIXES = (".c", ".cmake", ".cpp", ".cu", ".cuh", ".h", ".in", ".txt")


@dataclass(frozen=True)
class Origin:
    """What a patched build was made from. All is None for one that `ggml-flashrt build` did not make."""

    host: str | None = None  # llama.cpp's commit, or "custom" after --source
    cuda: str | None = None  # the toolkit's version; None for a CPU build
    overlay_sha256: str | None = None


@dataclass(frozen=True)
class Provenance(Origin):
    gpus: tuple[str, ...] = ()
    driver: str | None = None


def provenance(builds: Builds) -> Provenance:
    gpus = tuple(device.name for device in builds.devices)
    return Provenance(**asdict(read_origin(builds.flashrt)), gpus=gpus, driver=driver_version() if gpus else None)


def overlay_sha256(patches: Sequence[Path]) -> str:
    """A hash of the patches and of the overlay's sources as they are now, whatever their folder and line ends."""
    sources = {
        name.as_posix(): path
        for name, path in list_files(layout.CSRC).items()
        if name.suffix in SOURCE_SUFFIXES and name.parts[0] != "probe" and not name.name.startswith(".")
    }
    files = sources | {patch.name: patch for patch in patches}
    texts = {name: path.read_text(encoding="utf-8-sig", errors="surrogateescape") for name, path in files.items()}
    return hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()


def write_origin(folder: Path, origin: Origin) -> None:
    (folder / ORIGIN_FILE).write_text(json.dumps({"version": ORIGIN_VERSION, **asdict(origin)}, indent=2) + "\n")


def read_origin(folder: Path) -> Origin:
    path = folder / ORIGIN_FILE
    if not path.exists():
        return Origin()
    try:
        record = json.loads(path.read_bytes())
        if record["version"] == ORIGIN_VERSION:
            return Origin(record["host"], record["cuda"], record["overlay_sha256"])
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is damaged or from another version of ggml-flashrt; make the builds again.")
