"""A checkpoint's safetensors files, read a piece at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.overwrites import note_input
from ggml_flashrt.policy.checkpoint.settings import unsupported
from ggml_flashrt.policy.extra import extra
from ggml_flashrt.policy.sizes import EMBEDDINGS, PATCHES, POSITIONS, Sizes, Tower, weight_shapes

_VLM, _EXPERT = r"paligemma_with_expert\.paligemma\.(model\.)?", r"paligemma_with_expert\.gemma_expert\."
_STARTS = {
    _VLM + r"vision_tower\.(vision_model\.)?": "vision.",
    _VLM + r"multi_modal_projector\.": "projector.",
    _VLM + r"(language_model\.)?lm_head\.": "prefix.lm_head.",
    _VLM + r"language_model\.(model\.)?": "prefix.",
    _EXPERT + r"(model\.)?": "expert.",
    r"(action_(?=time_mlp))?": "",
}
_TIED_HEAD = "prefix.lm_head.weight"
_UNUSED = (_TIED_HEAD, "expert.lm_head.weight", "expert.embed_tokens.weight", "vision.embeddings.position_ids")


@dataclass(frozen=True)
class _Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    extra("ml_dtypes")  # teaches numpy bfloat16
    library = extra("safetensors")
    note_input(path)
    try:
        with library.safe_open(path, "np") as file:
            yield file
    except (library.SafetensorError, FileNotFoundError) as error:
        raise UserError(f"cannot read {path} ({error}); download it again, or run `git lfs pull`.") from error


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        whole = folder / "model.safetensors"
        for path in [whole] if whole.exists() else sorted(folder.glob("model-*.safetensors")):
            with open_safetensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    view = file.get_slice(key)
                    self._entries[_short_name(key)] = _Entry(path, key, tuple(view.get_shape()), view.get_dtype())
        if not self._entries:
            raise _no_weights(folder)
        if _TIED_HEAD in self._entries:
            self._entries.setdefault(EMBEDDINGS, self._entries[_TIED_HEAD])

    def measure(self, settings: Sizes) -> Sizes:
        """`settings` with the sizes that the weights show. Refuses weights that are not exactly those of a Pi0.5."""
        head = self._shape("prefix.layers.0.self_attn.k_proj.weight")[0]
        prefix, expert = (
            self._tower(
                f"{stage}.layers", "up_proj", self._shape(f"{stage}.layers.0.self_attn.q_proj.weight")[0] // head
            )
            for stage in ("prefix", "expert")
        )
        patch = self._shape(f"{PATCHES}.weight")[-1]
        sizes = replace(
            settings,
            vision=self._tower("vision.encoder.layers", "fc1", settings.vision.heads),
            prefix=prefix,
            expert=replace(expert, layers=prefix.layers),
            head_size=head,
            patch=patch,
            side=patch * isqrt(self._shape(POSITIONS)[0]),
            vocabulary=self._shape(EMBEDDINGS)[0],
            action_width=self._shape("action_in_proj.weight")[-1],
        )
        shapes = weight_shapes(sizes)
        for name, entry in self._entries.items():
            if name not in shapes and name not in _UNUSED:
                raise unsupported(entry.file, f"the tensor {entry.key}")
            if name in shapes and entry.dtype not in ("F32", "F16", "BF16"):
                raise unsupported(entry.file, f"{entry.key} in {entry.dtype}")
        for name, shape in shapes.items():
            if (found := self._shape(name)) != shape:
                raise UserError(f"{self._entries[name].key} has the shape {found}, not {shape}; give a Pi0.5 model.")
        return sizes

    def read(self, name: str, rows: slice) -> np.ndarray:
        """Each call maps the file anew, so the pages that it touched do not add up."""
        entry = self._entries[name]
        with open_safetensors(entry.file) as file:
            return file.get_slice(entry.key)[rows].astype(np.float32)

    def _tower(self, layers: str, up: str, heads: int) -> Tower:
        shape = self._shape(f"{layers}.0.mlp.{up}.weight")
        indices = {name.removeprefix(layers).split(".")[1] for name in self._entries if name.startswith(layers + ".")}
        return Tower(len(indices), shape[-1], shape[0], heads)

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self._entries or not min(self._entries[name].shape, default=0):
            raise UserError(f"{self._folder} has no weight for {name}; give a whole Pi0.5 checkpoint.")
        return self._entries[name].shape


def _short_name(key: str) -> str:
    name = key.removeprefix("model.")
    return next(short + name[found.end() :] for start, short in _STARTS.items() if (found := re.match(start, name)))


def _no_weights(folder: Path) -> UserError:
    if (folder / "params").is_dir():
        return UserError(f"{folder} is an Orbax checkpoint; turn it into safetensors with openpi's converter first.")
    if (folder / "adapter_config.json").exists():
        return UserError(f"{folder} holds only a PEFT adapter; merge it into its base model first.")
    return UserError(f"{folder} has no model.safetensors; give the folder of a lerobot or openpi checkpoint.")
