"""Where NVIDIA's tracing library is."""

import tempfile
from pathlib import Path

from ggml_flashrt.cache import locked
from ggml_flashrt.console import notice
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.finished import read_finished
from ggml_flashrt.host.toolkit import WHEEL_ROOT, WHEEL_VERSION, library_folder, toolkit_version, wheel_folder
from ggml_flashrt.host.tools import pip


def cupti_library(builds: Builds) -> str:
    """That of the toolkit that made `builds`, or else a name for the loader to find."""
    record = read_finished(builds.root)
    root = Path(record.toolkit) if record and record.toolkit else None
    if root is None or not root.exists():
        return _name(WHEEL_VERSION)
    name = _name(toolkit_version(root))
    places = (library_folder(root) / name, root / "extras/CUPTI/lib64" / name)
    if root == wheel_folder() / WHEEL_ROOT and not places[0].exists():
        _add_to_wheels(root)
    return str(next(filter(Path.exists, places), name))


def _name(version: str) -> str:
    return f"libcupti.so.{version.partition('.')[0]}"


def _add_to_wheels(root: Path) -> None:
    """Complete wheels that were installed without CUPTI. They stay in place, as builds have their path."""
    notice(f"Adding NVIDIA's CUPTI to {root}")
    with locked(wheel_folder()), tempfile.TemporaryDirectory(dir=root) as scratch:
        pip(["install", "--target", scratch, f"cuda-toolkit[cupti]=={WHEEL_VERSION}"], "cannot install CUPTI")
        for library in Path(scratch, WHEEL_ROOT, "lib").iterdir():
            library.replace(root / "lib" / library.name)
