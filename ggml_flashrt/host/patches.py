"""Applying the host patches, away from the tree that they are for."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.mirror import Listing, list_files, mirror
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.tools import cause, require

FILE_HEADER = re.compile(r"^(?:---|\+\+\+) [^/\s]+/([^\t\n]+)", re.MULTILINE)


def host_patches() -> list[Path]:
    return sorted(layout.PATCHES.glob("*.patch"))


def affected_files(patches: Sequence[Path]) -> set[Path]:
    return {Path(name) for patch in patches for name in FILE_HEADER.findall(_read(patch))}


def apply_patches(pristine: Listing, patches: Sequence[Path], scratch: Path) -> Listing:
    """The tree after `patches`. The files that they change are written to `scratch`; the rest stay where they are."""
    affected = affected_files(patches)
    mirror({name: pristine[name] for name in affected if name in pristine}, scratch)
    for patch in patches:
        done = subprocess.run(
            [require("patch", "patch"), "-p1", "--batch", "--forward", "--fuzz=0", "--no-backup-if-mismatch"],
            cwd=scratch,
            input=_read(patch),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="surrogateescape",
        )
        if done.returncode != 0:
            raise UserError(
                f"{patch.name} does not apply ({cause(done.stdout)}); "
                f"use an unpatched llama.cpp {read_pin().commit}, or update the patch."
            )
    return {name: path for name, path in pristine.items() if name not in affected} | list_files(scratch)


def _read(patch: Path) -> str:
    return patch.read_text(encoding="utf-8-sig", errors="surrogateescape")
