"""The host's source distribution."""

import hashlib
import tarfile
import tempfile
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir, locked, staged_folder
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.pin import Pin, read_pin
from ggml_flashrt.host.tools import pip


def sdist_dir() -> Path:
    """The unpacked source distribution, fetched on first use. It holds `llama_cpp/` and `vendor/llama.cpp/`."""
    pin = read_pin()
    folder = cache_dir() / "sources" / pin.sha256[:12]
    if not folder.exists():
        with locked(folder):
            if not folder.exists():  # another process may have made it meanwhile
                _unpack(pin, folder)
    if not (folder / pin.stem / pin.tree).is_dir():
        raise UserError(f"{folder} has no {pin.stem}/{pin.tree}; make {layout.PIN} describe one archive.")
    return folder / pin.stem


def _unpack(pin: Pin, folder: Path) -> None:
    archive = folder.with_name(f"{pin.stem}.tar.gz")
    if not archive.exists():
        _download(pin, archive)
    _check_hash(pin, archive)
    with staged_folder(folder) as staging, tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _path: member  # the hash vouches for the archive
        tar.extractall(staging, (member for member in tar if ".git" not in Path(member.name).parts))


def _download(pin: Pin, archive: Path) -> None:
    notice(f"Fetching llama.cpp {pin.commit} ({pin.package} {pin.version})")
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        # pip runs the package's build backend to read its metadata, so pip must know the hash as well.
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text(f"{pin.package}=={pin.version} --hash=sha256:{pin.sha256}\n")
        pip(
            ["download", "--no-deps", "--no-binary", pin.package, "--dest", scratch, "--requirement", requirements],
            f"cannot fetch {pin.package} {pin.version} with the pinned hash",
        )
        Path(scratch, archive.name).rename(archive)


def _check_hash(pin: Pin, archive: Path) -> None:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != pin.sha256:
        raise UserError(
            f"{archive} has SHA-256 {found}, not the pinned {pin.sha256}; "
            f"delete it to fetch it again, or correct {layout.PIN}."
        )
