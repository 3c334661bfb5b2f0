"""Output files that appear whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.overwrites import require_no_input

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_writable(path: Path) -> None:
    """Refuse now an output file that could not be written after long work."""
    require_no_input(path)
    _create_temporary(path).unlink()


@contextmanager
def atomic_output(path: Path, revises: bool = False) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, which becomes `path` on success and is removed on failure.

    An unwritable `path` is refused on entry, before the caller does any work. So is an input of the command, unless
    the caller `revises` that file on purpose.
    """
    if not revises:
        require_no_input(path)
    temporary = _create_temporary(path)
    try:
        yield temporary
        if not revises:
            require_no_input(path)  # it may have been read since
        temporary.replace(path)
    except OSError as error:
        if error.errno in DISK_FULL:
            raise _cannot_write(path, error) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _create_temporary(path: Path) -> Path:
    temporary = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file; give the name of a file to write.")
        temporary.touch()
    except OSError as error:
        raise _cannot_write(path, error) from error
    return temporary


def _cannot_write(path: Path, error: OSError) -> UserError:
    if error.errno in DISK_FULL:
        return UserError(f"no room to write {path}: {error.strerror}; free some space or use another disk.")
    return UserError(f"cannot write {path}: {error.strerror}; choose a folder that exists and is writable.")
