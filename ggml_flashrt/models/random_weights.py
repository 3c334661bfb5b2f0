"""Random data for the tensors of a preset, made about as fast as a disk takes it."""

from collections.abc import Iterator
from math import prod
from statistics import NormalDist

import numpy as np
from gguf import GGMLQuantizationType, quants

from ggml_flashrt.models import nvfp4
from ggml_flashrt.models.layers import Weight
from ggml_flashrt.models.presets import Preset
from ggml_flashrt.models.tensors import BLOCK_SIZES

# Matrices read round and round a pool of blocks. Its length is prime, so this many rows in a row all differ.
_POOL_BLOCKS = 262_139
_CODE_RMS = 2.8  # as in trained weights, where a group's largest value maps to 6
_TWO_LEVEL_RMS = 200 * _CODE_RMS  # block scales then reach the top binade, as those of real files do
_SCALED_RMS = {"NVFP4": _TWO_LEVEL_RMS, "F8_E4M3": 64.0}  # of the stored values, which a `.scale` brings down
_INPUT_SCALE = 0.01
# Where a block has its F16 scales, and their ratios. A second one centres unsigned codes.
_K_SCALES = {"Q4_K": (0, [1.0, 7.5]), "Q5_K": (0, [1.0, 15.5]), "Q6_K": (208, [1.0])}
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])


class RandomWeights:
    def __init__(self, preset: Preset) -> None:
        self._preset = preset
        self._rng = np.random.default_rng(preset.seed)
        self._pools: dict[tuple[str, float], np.ndarray] = {}

    def chunks(self, weight: Weight) -> Iterator[np.ndarray]:
        """The data of `weight`, then that of each of its scales."""
        if weight.role != "matrix":
            yield quants.quantize(self._values(weight).astype(np.float32), GGMLQuantizationType[weight.type])
        elif weight.scales:
            stored_rms = _SCALED_RMS[weight.type]
            yield from self._slices(weight, stored_rms)
            yield (weight.rms / stored_rms * self._rng.uniform(0.8, 1.2, weight.matrices)).astype(np.float32)
            if "input_scale" in weight.scales:
                yield np.full(weight.matrices, _INPUT_SCALE, np.float32)
        else:
            yield from self._slices(weight, weight.rms)

    def _values(self, weight: Weight) -> np.ndarray:
        shape = weight.shape[::-1]
        if weight.role == "bias":
            return self._rng.normal(weight.mean, weight.rms, shape)
        if weight.role == "rope_factors":  # only the first quarter of the pairs turn
            return np.where(np.arange(shape[0]) < shape[0] // 4, 1.0, 1e30)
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
        if kind == "NVFP4":
            return self._nvfp4_pool(shape, rms)
        if kind == "MXFP4" or kind in _K_SCALES:
            return self._random_blocks(kind, rms)
        values = self._rng.standard_normal(shape, np.float32) * np.float32(rms)
        if kind == "F8_E4M3":  # a block scale of NVFP4, with a sign
            return nvfp4.nearest_scale(np.abs(values)) | (values < 0) * np.uint8(0x80)
        return quants.quantize(values.reshape(1, -1), GGMLQuantizationType[kind]).reshape(_POOL_BLOCKS, -1)

    def _random_blocks(self, kind: str, rms: float) -> np.ndarray:
        """Random bytes under scales that give `rms`. gguf encodes these types slowly, or not at all."""
        blocks = self._rng.integers(256, size=(_POOL_BLOCKS, BLOCK_SIZES[kind][1]), dtype=np.uint8)

        def set_scales(rows: np.ndarray, scales: np.ndarray) -> None:
            if kind == "MXFP4":
                rows[:, :1] = np.rint(127 + np.log2(scales))
            else:
                start, ratios = _K_SCALES[kind]
                rows[:, start : start + 2 * len(ratios)] = (scales * ratios).astype(np.float16).view(np.uint8)

        sample = blocks[:256]
        set_scales(sample, np.ones((1, 1)))
        unit_rms = quants.dequantize(sample, GGMLQuantizationType[kind]).std()
        set_scales(blocks, rms / unit_rms * self._rng.uniform(0.6, 1.35, (_POOL_BLOCKS, 1)))
        return blocks

    def _nvfp4_pool(self, shape: tuple[int, int], rms: float) -> np.ndarray:
        # Without a `.scale`, small weights need the smallest block scales. Smaller codes leave those room to vary.
        typical_scale = max(rms / _CODE_RMS, float(nvfp4.SCALES[2]))
        scale_choices = nvfp4.nearest_scale(typical_scale * np.exp(0.3 * _NORMAL_QUANTILES - 0.09)).clip(min=1)
        code_choices = nvfp4.nearest_code(rms / typical_scale * _NORMAL_QUANTILES)
        scales = scale_choices[self._rng.integers(256, size=(_POOL_BLOCKS, nvfp4.BLOCK_GROUPS), dtype=np.uint8)]
        return nvfp4.pack(scales, code_choices[self._rng.integers(256, size=shape, dtype=np.uint8)])
