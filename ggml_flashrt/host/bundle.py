"""One relocatable archive that runs the checks on a machine with only Python, numpy and CUDA."""

import hashlib
import io
import lzma
import platform
import shutil
import tarfile
import tempfile
from importlib.metadata import distribution, distributions
from pathlib import Path
from typing import IO

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir, locked
from ggml_flashrt.console import notice
from ggml_flashrt.files import atomic_output
from ggml_flashrt.host.binding import binding_dir
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.mirror import Listing, fingerprint, list_files
from ggml_flashrt.host.patches import affected_files, host_patches
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.tools import require, run_quietly

TOP_FOLDER = Path("ggml-flashrt")
PREBUILT = Builds(Path(layout.PREBUILT.name))
PROJECT_FOLDERS = ("ggml_flashrt", "harness", "hosts", "tests", "qualification", "bindings")
PROJECT_FILES = ("pyproject.toml", "README.md", "LICENSE")
# MarkupSafe and PyYAML also work without their compiled parts.
PURE_PYTHON = (
    "click", "diskcache", "filelock", "gguf", "jinja2", "markupsafe", "pyyaml", "tabulate", "tqdm", "typing-extensions",
)  # fmt: skip
# These travel where they are installed, as with the `dev` extra, so that the GPU tests run from the bundle.
TEST_TOOLS = {"execnet", "iniconfig", "packaging", "pluggy", "pygments", "pytest", "pytest-xdist", "websockets"}
# Larger than the largest library, so that the second of two near-twins compresses to their difference.
DICTIONARY_BYTES = 192 << 20
LAUNCHER = f"""#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
export PYTHONPATH="$here:$here/{PREBUILT.python}${{PYTHONPATH:+:$PYTHONPATH}}"
exec python3 -P -m ggml_flashrt "$@"
"""


def write_bundle(builds: Builds, out: Path) -> None:
    """Write a tar file as two xz streams, which readers join. The first is slow to pack and seldom changes."""
    binaries = _under(PREBUILT.stock, list_files(builds.stock)) | _under(PREBUILT.flashrt, list_files(builds.flashrt))
    overlay = {name: path for name, path in binaries.items() if "flashrt" in name.name}
    host = {name: path for name, path in binaries.items() if name not in overlay}
    with atomic_output(out) as temporary, temporary.open("wb") as archive:
        _append_host_stream(builds, host | _python_packages(builds), archive)
        with lzma.open(archive, "wb") as stream, tarfile.open(fileobj=stream, mode="w") as tar:
            _add_files(tar, overlay | _project_files() | _patched_sources(builds))
            launcher = tarfile.TarInfo(str(TOP_FOLDER / "ggml-flashrt"))
            launcher.size, launcher.mode = len(LAUNCHER), 0o755
            tar.addfile(launcher, io.BytesIO(LAUNCHER.encode()))


def _append_host_stream(builds: Builds, files: Listing, archive: IO[bytes]) -> None:
    folder = cache_dir() / "bundles" / hashlib.sha256(bytes(builds.root)).hexdigest()[:8]
    packed = folder / f"{fingerprint(files)[:16]}.xz"
    with locked(folder):
        if not packed.exists():
            notice("Compressing the host. This takes about a minute, and later bundles reuse it.")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            filters = [{"id": lzma.FILTER_X86}] if platform.machine() == "x86_64" else []
            filters.append({"id": lzma.FILTER_LZMA2, "dict_size": DICTIONARY_BYTES})
            with atomic_output(packed) as temporary, lzma.open(temporary, "wb", filters=filters) as stream:
                # Left open, because closing it would write the end-of-archive mark.
                _add_files(tarfile.TarFile(fileobj=stream, mode="w"), files)
        with packed.open("rb") as file:
            shutil.copyfileobj(file, archive)


def _add_files(tar: tarfile.TarFile, files: Listing) -> None:
    """Add files, stripped, with twins side by side. A file equal to the one before it becomes a hard link."""
    previous_name, previous_content = "", b""
    for name in sorted(files, key=lambda name: (name.name, name)):
        origin = files[name]
        status = origin.lstat()
        member = tarfile.TarInfo(str(TOP_FOLDER / name))
        member.mode, member.mtime = 0o755 if status.st_mode & 0o100 else 0o644, int(status.st_mtime)
        if origin.is_symlink():
            member.type, member.linkname = tarfile.SYMTYPE, str(origin.readlink())
            tar.addfile(member)
        elif (content := _stripped(origin)) and content == previous_content:
            member.type, member.linkname = tarfile.LNKTYPE, previous_name
            tar.addfile(member)
        else:
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
            previous_name, previous_content = member.name, content


def _stripped(path: Path) -> bytes:
    content = path.read_bytes()
    if not content.startswith(b"\x7fELF"):
        return content
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, path.name)
        run_quietly([require("strip", "binutils"), "-o", copy, path], f"cannot strip {path}", "build it again")
        return copy.read_bytes()


def _project_files() -> dict[Path, Path]:
    files = {Path(name): layout.PROJECT / name for name in PROJECT_FILES if (layout.PROJECT / name).exists()}
    for folder in PROJECT_FOLDERS:
        files |= _under(Path(folder), list_files(layout.PROJECT / folder))
    return files


def _patched_sources(builds: Builds) -> dict[Path, Path]:
    """The host's files that the patches change, as they were before, for the pins gate."""
    tree, affected = read_pin().tree, affected_files(host_patches())
    pristine = list_files(binding_dir(builds) / tree)
    return _under(PREBUILT.python / tree, {name: path for name, path in pristine.items() if name in affected})


def _python_packages(builds: Builds) -> dict[Path, Path]:
    files = _under(Path("llama_cpp"), list_files(binding_dir(builds) / "llama_cpp"))
    installed = {package.name.lower() for package in distributions()}
    for name in (*PURE_PYTHON, *TEST_TOOLS & installed):
        for file in distribution(name).files or ():
            if file.suffix not in (".so", ".pyc") and ".." not in file.parts:
                files[Path(file)] = Path(file.locate())
    return _under(PREBUILT.python, files)


def _under(folder: Path, files: Listing) -> dict[Path, Path]:
    return {folder / name: path for name, path in files.items()}
