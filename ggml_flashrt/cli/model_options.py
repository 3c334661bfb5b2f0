"""Options that choose a preset, its size and the cache's types."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ggml_flashrt.checks.preset_model import preset_model
from ggml_flashrt.cli.options import Callback
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import CACHE_TYPES, KvCache
from ggml_flashrt.models.published import ALL_PRESETS

MOST_LAYERS = 512  # LLAMA_MAX_LAYERS
PRESET = click.Choice(list(ALL_PRESETS))
PRESETS_EPILOG = (
    f"Presets: {', '.join(name for name in ALL_PRESETS if not name.endswith('-tiny'))}. "
    "Add -tiny to a name for a file of some megabytes."
)

layers_option = click.option(
    "--layers",
    type=click.IntRange(1, MOST_LAYERS),
    metavar="N",
    help="Give the preset N layers. Four are enough for every kind of layer that it has.",
)
preset_option = click.option(
    "--preset", type=PRESET, metavar="NAME", help="Use this preset, which is written to the cache."
)
DEPTH = click.IntRange(0, 2**24)


def chosen_models(
    paths: Sequence[Path], preset: str | None, layers: int | None, draft_block: bool = False
) -> Sequence[Path]:
    """The files of -m, or else that of --preset."""
    if paths and (preset or layers):
        raise UserError("--preset and --layers make a model of their own; give them without -m.")
    if not (paths or preset):
        raise UserError("there is no model to run; give -m MODEL or --preset NAME.")
    return [preset_model(preset, layers, draft_block)] if preset else paths


def cache_options(command: Callback) -> Callback:
    """Add -ctk and -ctv. The command gets them as `cache`."""
    kind: dict[str, Any] = {"type": click.Choice(CACHE_TYPES), "default": "f16", "metavar": "TYPE"}

    @click.option("-ctk", "--cache-type-k", **kind, help="The type of the K cache, such as q8_0.  [default: f16]")
    @click.option("-ctv", "--cache-type-v", **kind, help="The type of the V cache.  [default: f16]")
    @functools.wraps(command)
    def wrapper(*arguments: Any, cache_type_k: str, cache_type_v: str, **others: Any) -> None:
        command(*arguments, cache=KvCache(cache_type_k, cache_type_v), **others)

    return wrapper
