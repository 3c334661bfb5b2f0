"""Output files that appear whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ggml_flashrt.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, which becomes `path` on success and is removed on failure.

    An unwritable `path` is refused on entry, before the caller does any work.
    """
    temporary = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file; give the name of a file to write.")
        temporary.touch()
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}; choose a folder that exists and is writable."
        ) from error
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno in DISK_FULL:
            raise UserError(
                f"no room to write {path}: {error.strerror}; free some space or use another disk."
            ) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)
