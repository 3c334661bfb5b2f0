"""Answers that take too long for every start, kept in the cache's `serve/` folder."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggml_flashrt import __version__
from ggml_flashrt.cache import cache_dir, digest
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output

VERSION = 1


def remembered(kind: str, key: object, find: Callable[[], Any]) -> Any:
    """What `find` gives, which JSON must hold. It is called again only for another `key`, or after damage."""
    name = f"serve/{kind}-{digest(__version__, key)[:16]}.json"
    with suppress(UserError, OSError, ValueError, LookupError, TypeError):
        record = json.loads((cache_dir() / name).read_bytes())
        if record["version"] == VERSION:
            return record["answer"]
    answer = find()
    try:
        path = cache_dir() / name
        path.parent.mkdir(exist_ok=True)
        with atomic_output(path) as temporary:
            temporary.write_text(json.dumps({"version": VERSION, "answer": answer}))
    except (UserError, OSError) as error:
        notice(f"{name} is not remembered, so the next start is slower too: {error}")
    return answer


def file_state(path: Path) -> tuple[str, int, int]:
    """Part of a key, which changes when the file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns
