"""The cache folder, which holds downloads, builds and synthetic models."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Keep other processes out of one cache entry."""
    from filelock import FileLock, Timeout  # slow to import, and a command whose builds are finished takes no lock

    lock = FileLock(entry.with_name(f".{entry.name}.lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        notice(f"Waiting for another ggml-flashrt process that is working on {entry}")
        lock.acquire()
    except OSError as error:
        raise UserError(
            f"{entry} is missing or out of date, and cannot be written: {error.strerror}; "
            f"run the command once as the cache's owner, or set {CACHE_VARIABLE} to a folder of your own."
        ) from error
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
