"""The C++ arithmetic of FP8 has the bits of Python's, and the emulated product is numpy's."""

import ctypes

import numpy as np
import pytest

from ggml_flashrt.calibration.emulation import Emulator
from ggml_flashrt.calibration.forward import STEP, open_runner
from ggml_flashrt.calibration.scales import Calibration, scale_of
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import check_model
from kit.fp8 import E4M3, TIES, nearest


@pytest.fixture(scope="module")
def library(host):
    return Probe(host.probe).library


@pytest.fixture(scope="module")
def round_in_cpp(library):
    signature = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_float)

    def round_values(values, scale):
        values = np.array(values, np.float32)
        return values, signature(("frt_fp8_round", library))(values.ctypes.data, values.size, scale)

    return round_values


def test_scales_and_alphas_have_the_same_bits(library):
    scale = ctypes.CFUNCTYPE(*[ctypes.c_float] * 2)(("frt_fp8_scale", library))
    alpha = ctypes.CFUNCTYPE(*[ctypes.c_float] * 3)(("frt_fp8_alpha", library))
    pairs = [(0, 0), (0, 448), *np.exp(np.random.default_rng(0).uniform(-25, 12, (2000, 2)))]
    inputs, weights = (dict(enumerate(map(scale_of, maxima))) for maxima in zip(*pairs, strict=True))
    assert list(zip(inputs.values(), weights.values(), strict=True)) == [(scale(a), scale(b)) for a, b in pairs]
    assert (inputs[1], weights[1]) == (float(np.float32(1e-12)), 1)
    alphas = Calibration(None, inputs, weights, {}, [], [], 1, {}, {}).alphas
    assert alphas == {index: alpha(inputs[index], weights[index]) for index in inputs}


@pytest.mark.parametrize("scale", [1, 0.25, scale_of(3.7), scale_of(0)])
def test_rounding_has_the_same_bits(round_in_cpp, scale):
    edges = np.float32([*E4M3, *TIES, 464])
    spread = np.exp2(np.random.default_rng(0).uniform(-14, 11, 100_000)).astype(np.float32)
    magnitudes = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf), spread])
    values = np.concatenate([magnitudes, -magnitudes]) * np.float32(scale)
    rounded, _saturated = round_in_cpp(values, scale)
    np.testing.assert_array_equal(rounded.view(np.uint32), nearest(values, scale).view(np.uint32))


@pytest.mark.parametrize(
    ("value", "expected", "saturated"),
    [
        (17, 16, 0),
        (19, 20, 0),
        (2**-10, 0, 0),
        (464, 448, 0),
        (464.0001, 448, 1),
        (-3e38, -448, 1),
        (np.inf, 448, 1),
        (-np.inf, -448, 1),
        (np.nan, 448, 1),
    ],
)
def test_values_saturate_and_never_become_nan(round_in_cpp, value, expected, saturated):
    rounded, count = round_in_cpp([value] * 19, 1)  # enough for the vector loop and for its tail
    assert (set(rounded), count) == ({expected}, 19 * saturated)


def test_an_emulated_product_is_numpys_in_every_step(host, altered, weights, normed_embeddings):
    # With these at zero the blocks add nothing, so the head gets the normed embeddings.
    path = altered(0, *(name for name in weights if name.endswith(("attn_output.weight", "ffn_down.weight"))))
    tokens = [5, 6, 7, 8] * (STEP // 2 + 1)
    inputs, head = (normed_embeddings * weights["output_norm.weight"])[tokens], weights["output.weight"]
    scales = scale_of(np.abs(inputs).max() / 2), scale_of(np.abs(head).max())
    expected = nearest(inputs, scales[0]) @ nearest(head, scales[1]).T * np.prod(scales) * weights["output.scale"]
    with open_runner(host, check_model(path)) as runner:
        emulator = Emulator(host, runner, {"output.weight": scales})
        logits = emulator.logits([tokens], ["output.weight"])
    np.testing.assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())
    assert emulator.saturated["output.weight"] == (np.abs(inputs) / scales[0] > 464).sum() > 0
