"""The JSON file that a check can write."""

import json
from dataclasses import asdict
from pathlib import Path

from ggml_flashrt import __version__
from ggml_flashrt.checks.rig import Rig
from ggml_flashrt.files import atomic_output

FORMAT_VERSION = 1


def write_report(path: Path | None, check: str, rig: Rig | None, **results: object) -> None:
    """Write `results`, which may hold dataclasses, after a description of what they were measured on."""
    if path is None:
        return
    report = {
        "format": f"ggml-flashrt/{check}",
        "version": FORMAT_VERSION,
        "flashrt_version": __version__,
        **(_describe(rig) if rig else {}),
        **results,
    }
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(report, indent=2, default=asdict, allow_nan=False) + "\n", encoding="utf-8")


def _describe(rig: Rig) -> dict[str, object]:
    return {
        "builds": str(rig.builds.root),
        "gpus": [device.name for device in rig.builds.devices],
        "variables": rig.variables(),
        "windows": rig.windows,
    }
