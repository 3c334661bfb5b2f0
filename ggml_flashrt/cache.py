"""The cache folder, which holds downloads, builds and synthetic models."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError

CACHE_VARIABLE = "GGML_FLASHRT_CACHE"


def cache_dir() -> Path:
    path = Path(os.environ.get(CACHE_VARIABLE) or "~/.cache/ggml-flashrt").expanduser().resolve()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the cache {path}: {error.strerror}; set {CACHE_VARIABLE} elsewhere.") from error
    return path


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Keep other processes out of one cache entry."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_name(f".{entry.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        notice(f"Waiting for another ggml-flashrt process that is working on {entry}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def staged_folder(entry: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `entry` on success. The caller holds the entry's lock."""
    staging = entry.with_name(f".{entry.name}.part")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        shutil.rmtree(entry, ignore_errors=True)
        staging.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
