"""Policies with random weights, and with statistics and a tokenizer, so that they can be served."""

import hashlib
import json
import zlib
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from math import prod, sqrt
from pathlib import Path

import numpy as np

from ggml_flashrt import __version__
from ggml_flashrt.cache import cache_dir, locked
from ggml_flashrt.console import notice
from ggml_flashrt.policy.file import write_policy_file
from ggml_flashrt.policy.processing import Processing, Scaling
from ggml_flashrt.policy.sizes import Shapes, Sizes, Tower, weight_shapes

POLICY_PRESETS = {
    "pi05": Sizes(),
    # The true head sizes, and rows that are whole blocks where the true ones are, so that a GPU takes the same kernels.
    "pi05-tiny": Sizes(
        Tower(2, 576, 208, 8), Tower(2, 256, 512, 2), Tower(2, 128, 256, 2), side=112, vocabulary=512, chunk=10
    ),
}
CAMERAS = [f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]
WORDS = "Task State Action pick put open close up down in on the a red blue cup bowl plate drawer and it".split()  # noqa: SIM905
# Open gates and sharp attention, without which the actions would hardly depend on the observation.
GAINS = {"expert.*.dense.bias": 5, "expert.*.q_proj.weight": 3}


def synthesize_policy(preset: str, out: Path, layers: int | None = None, seed: int = 0, kind: str = "BF16") -> str:
    """The same arguments give the same bytes. Returns a line for the user."""
    sizes = POLICY_PRESETS[preset]
    if layers:
        vision, prefix, expert = (replace(it, layers=layers) for it in (sizes.vision, sizes.prefix, sizes.expert))
        sizes = replace(sizes, vision=vision, prefix=prefix, expert=expert)
    # Statistics for every dimension suit any robot.
    dimensions = np.arange(sizes.action_width)
    scaling = Scaling.of_range(-1 - dimensions / 16, 2 + dimensions / 4)
    processing = Processing("lerobot", CAMERAS, scaling, scaling)
    read = partial(_random_rows, weight_shapes(sizes), seed)
    return write_policy_file(out, f"{preset} with random weights", sizes, processing, _tokenizer(), read, kind)


def preset_policy(preset: str, kind: str = "BF16") -> Path:
    """The preset's GGUF in the cache, written on first use."""
    key = hashlib.sha256(f"{__version__} {POLICY_PRESETS[preset]}".encode()).hexdigest()[:8]
    path = cache_dir() / "models" / f"{preset}-{kind.lower()}-{key}.gguf"
    with locked(path):
        if not path.exists():
            notice(synthesize_policy(preset, path, kind=kind))
    return path


def random_bytes(count: int, *seed: int) -> np.ndarray:
    """The generator's raw bits, which, unlike its distributions, are the same in every release of numpy."""
    return np.random.PCG64(seed).random_raw(-(-count // 8)).view(np.uint8)[:count]


def _random_rows(shapes: Shapes, seed: int, name: str, span: slice) -> np.ndarray:
    """Each product keeps the size of its input, so that every part of the model moves the actions."""
    columns = prod(shapes[name][1:])
    levels = random_bytes((span.stop - span.start) * columns, seed, zlib.crc32(name.encode()), span.start)
    deviation = 1 / sqrt(columns) if columns > 1 else 0.1
    deviation *= next((gain for pattern, gain in GAINS.items() if fnmatchcase(name, pattern)), 1)
    values = (levels - np.float32(127.5)) * np.float32(deviation * sqrt(12) / 256)
    is_layer_norm = name.startswith("vision.") and "norm" in name and name.endswith(".weight")
    return values + 1 if is_layer_norm else values


def _tokenizer() -> bytes:
    """As in PaliGemma's, a common word is one token, and so is each digit."""
    pieces = ["<pad>", "<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [space + word for word in WORDS for space in ("", " ")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True, "ignore_merges": True}
    words = {"type": "Split", "pattern": {"Regex": " ?[A-Za-z]+"}, "behavior": "Isolated", "invert": False}
    return json.dumps({"version": "1.0", "pre_tokenizer": words, "model": model}).encode()
