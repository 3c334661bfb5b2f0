"""The JSON file that a check can write."""

import json
import os
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from ggml_flashrt import __version__
from ggml_flashrt.console import notice
from ggml_flashrt.files import atomic_output
from ggml_flashrt.host.provenance import provenance
from ggml_flashrt.host.rig import Rig

FORMAT_VERSION = 1


def write_report(path: Path | None, check: str, rig: Rig | None, **results: object) -> None:
    if path is not None:
        _write(path, make_report(check, rig, **results))
        _progress_file(path).unlink(missing_ok=True)


def write_progress(path: Path | None, check: str, rig: Rig, **results: object) -> None:
    """Keep the finished parts of a long check in case it is stopped. An earlier result in `path` stays whole."""
    if path is not None:
        _write(_progress_file(path), make_report(check, rig, unfinished=True, **results))
        notice(f"The results so far are in {_progress_file(path)}")


def make_report(check: str, rig: Rig | None, **results: object) -> dict[str, Any]:
    """`results`, which may hold dataclasses, as plain data after a description of what they were measured on."""
    setup = {**asdict(provenance(rig.builds)), "variables": rig.variables(), "windows": rig.windows} if rig else {}
    header = {"format": f"ggml-flashrt/{check}", "version": FORMAT_VERSION, "flashrt_version": __version__}
    return header | _plain(setup | results)


def _progress_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _write(path: Path, report: dict[str, Any]) -> None:
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _plain(value: Any) -> Any:
    """Results get shared, so the path of a file or folder on this machine is cut to its name."""
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(asdict(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # Unlike Path.exists, this takes a message that is too long to be a path.
    if isinstance(value, str) and "/" in value and os.path.lexists(value):
        return Path(value).name
    return value
