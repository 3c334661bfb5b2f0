"""Keeping a folder equal to a set of files while touching only what differs, so that builds stay incremental."""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ggml_flashrt.files import atomic_output

# A path relative to the folder, and the file that has its content.
Listing = Mapping[Path, Path]


def list_files(root: Path) -> dict[Path, Path]:
    """The files and links under `root`, without git's data, Python's caches, models and CMake build trees."""
    found = {}
    for folder, folders, names in os.walk(root):
        here = Path(folder)
        folders[:] = [
            name
            for name in folders
            if name not in (".git", "__pycache__") and not (here / name / "CMakeCache.txt").exists()
        ]
        for name in names:
            if name != ".git" and not name.endswith(".gguf"):
                found[(here / name).relative_to(root)] = here / name
    return found


def fingerprint(files: Listing) -> str:
    """A digest that changes when a file is added, removed or written."""
    states = [(name, status.st_size, status.st_mtime_ns) for name in sorted(files) for status in [files[name].lstat()]]
    return hashlib.sha256(repr(states).encode()).hexdigest()


def mirror(files: Listing, folder: Path) -> None:
    """Make `folder` hold exactly `files`. Changed files get a new inode, so running programs keep the old one."""
    for name, path in list_files(folder).items():
        if name not in files:
            path.unlink()
    for name, origin in files.items():
        target = folder / name
        if _same(origin, target):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if origin.is_symlink():
            target.symlink_to(origin.readlink())
        else:
            with atomic_output(target) as temporary:
                shutil.copy(origin, temporary)


def _same(origin: Path, target: Path) -> bool:
    if origin.is_symlink() or target.is_symlink():
        return origin.is_symlink() and target.is_symlink() and origin.readlink() == target.readlink()
    filecmp.clear_cache()
    return target.exists() and filecmp.cmp(origin, target, shallow=False)
