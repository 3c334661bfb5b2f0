"""Random data for the tensors of a preset, made about as fast as a disk takes it."""

from collections.abc import Iterator
from math import prod
from statistics import NormalDist

import numpy as np
from gguf import GGMLQuantizationType, quants

from ggml_flashrt.models import nvfp4
from ggml_flashrt.models.layout import Weight
from ggml_flashrt.models.presets import Preset
from ggml_flashrt.models.tensors import BLOCK_SIZES

# Matrices read round and round a pool of blocks. Its length is prime, so this many rows in a row all differ.
_POOL_BLOCKS = 262_139
_CODE_RMS = 2.8  # as in trained weights, where a group's largest value maps to 6
_TWO_LEVEL_RMS = 200 * _CODE_RMS  # block scales then reach the top binade, as those of real files do
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])


class RandomWeights:
    def __init__(self, preset: Preset) -> None:
        self._preset = preset
        self._rng = np.random.default_rng(preset.seed)
        self._pools: dict[tuple[str, float], np.ndarray] = {}

    def chunks(self, weight: Weight) -> Iterator[np.ndarray]:
        """The data of `weight`, then that of its `.scale` if it has one."""
        if weight.role != "matrix":
            yield quants.quantize(self._values(weight).astype(np.float32), GGMLQuantizationType[weight.type])
        elif weight.type == "NVFP4" and self._preset.scales:
            yield from self._slices(weight, _TWO_LEVEL_RMS)
            yield (weight.rms / _TWO_LEVEL_RMS * self._rng.uniform(0.8, 1.2, weight.matrices)).astype(np.float32)
        else:
            yield from self._slices(weight, weight.rms)

    def _values(self, weight: Weight) -> np.ndarray:
        shape = weight.shape[::-1]
        if weight.role == "bias":
            return self._rng.normal(0, weight.rms, shape)
        if weight.role == "router":
            rows = self._rng.standard_normal(shape)
            rows *= weight.rms / rows.std(axis=1, keepdims=True)  # a longer row would be chosen more often
            return rows[np.arange(len(rows)) // self._preset.tied_router_rows]
        signs = self._rng.choice([-1, 1], shape) if weight.role == "signed_norm" else 1
        return signs * weight.rms * self._rng.uniform(0.75, 1.25, shape)

    def _slices(self, weight: Weight, rms: float) -> Iterator[np.ndarray]:
        if (weight.type, rms) not in self._pools:
            self._pools[weight.type, rms] = self._new_pool(weight.type, rms)
        pool = self._pools[weight.type, rms]
        remaining = prod(weight.shape) // BLOCK_SIZES[weight.type][0]
        start = int(self._rng.integers(_POOL_BLOCKS))
        while remaining:
            blocks = pool[start : start + remaining]
            yield blocks
            start, remaining = 0, remaining - len(blocks)

    def _new_pool(self, kind: str, rms: float) -> np.ndarray:
        shape = (_POOL_BLOCKS, BLOCK_SIZES[kind][0])
        if kind != "NVFP4":
            values = self._rng.standard_normal(shape, np.float32) * np.float32(rms)
            return quants.quantize(values.reshape(1, -1), GGMLQuantizationType[kind]).reshape(_POOL_BLOCKS, -1)
        # Without a `.scale`, small weights need the smallest block scales. Smaller codes leave those room to vary.
        typical_scale = max(rms / _CODE_RMS, float(nvfp4.SCALES[2]))
        scale_choices = nvfp4.nearest_scale(typical_scale * np.exp(0.3 * _NORMAL_QUANTILES - 0.09)).clip(min=1)
        code_choices = nvfp4.nearest_code(rms / typical_scale * _NORMAL_QUANTILES)
        scales = scale_choices[self._rng.integers(256, size=(_POOL_BLOCKS, nvfp4.BLOCK_GROUPS), dtype=np.uint8)]
        return nvfp4.pack(scales, code_choices[self._rng.integers(256, size=shape, dtype=np.uint8)])
