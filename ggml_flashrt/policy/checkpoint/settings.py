"""A checkpoint's JSON files and statistics."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.text import read_text_file


@contextmanager
def settings_of(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's object. A key that the body misses, or a value that it cannot use, is blamed on the file."""
    if not path.is_file():
        raise UserError(f"{path} is missing; give the whole folder of a lerobot or openpi checkpoint.")
    fix = "use the file as it was saved"
    try:
        yield json.loads(read_text_file(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}; mend the JSON.") from error
    except KeyError as error:
        raise UserError(f"{path} lacks {error}; {fix}.") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{path} has a value that cannot be used ({error}); {fix}.") from error


def unsupported(path: Path, option: str) -> UserError:
    return UserError(f"{path} asks for {option}, which is not implemented; use a checkpoint without it.")


def count(settings: Mapping[str, Any], key: str, most: int) -> int:
    if type(value := settings[key]) is not int or not 1 <= value <= most:
        raise ValueError(f"{key} is {value!r}, not a whole number from 1 to {most}")
    return value


def statistics(table: Mapping[str, Any], *keys: str) -> np.ndarray:
    """A row for each key."""
    rows = [np.asarray(table[key], np.float64) for key in keys]
    if any(row.shape != (rows[0].size,) or not row.size or not np.isfinite(row).all() for row in rows):
        raise ValueError(f"{' and '.join(keys)} must be equally long lists of finite numbers")
    return np.stack(rows)
