"""Presets in the cache, and the one that `compare` uses when it is given no model."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from ggml_flashrt import __version__
from ggml_flashrt.cache import cache_dir, locked
from ggml_flashrt.console import notice
from ggml_flashrt.models.presets import PRESETS, Preset
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.synth import synthesize

LARGEST_FIRST = ("flint", "qwen3moe", "llama", "granitemoe")
SMALLEST = "flint-tiny"
HEADROOM_BYTES = 3 << 30  # on the GPU for the KV cache and compute buffers; on the disk for everything else


def fitting_preset(free_device_bytes: int) -> str:
    """The largest preset that fits the GPU and the cache's disk."""
    free_disk_bytes = shutil.disk_usage(cache_dir()).free
    for name in LARGEST_FIRST:
        needed = PRESETS[name].file_bytes + HEADROOM_BYTES
        if needed <= free_device_bytes and (_cached_path(name, PRESETS[name]).exists() or needed <= free_disk_bytes):
            return name
    return SMALLEST


def preset_model(name: str, layers: int | None = None, draft_block: bool = False) -> Path:
    """The preset's GGUF in the cache, written on first use."""
    preset = replace(ALL_PRESETS[name], layers=layers or ALL_PRESETS[name].layers, draft_block=draft_block)
    path = _cached_path(name, preset)
    with locked(path):
        if not path.exists():
            notice(f"Writing {name} with random weights ({preset.file_bytes / 1e9:.2f} GB) to {path}")
            synthesize(preset, path)
    return path


def _cached_path(name: str, preset: Preset) -> Path:
    key = hashlib.sha256(f"{__version__} {preset}".encode()).hexdigest()[:8]
    return cache_dir() / "models" / f"{name}-{key}.gguf"
