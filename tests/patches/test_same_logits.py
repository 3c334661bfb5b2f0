"""The host patches against stock: the same statuses, logit bits, cached positions and saved states."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from ggml_flashrt.host.process import python_path
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize

SMALL = {"width": 64, "heads": 2, "kv_heads": 1, "head_width": 64, "ffn_width": 64, "vocab": 512}
FLINT = replace(PRESETS["flint-tiny"], **SMALL, experts=8, experts_used=2, expert_width=64, shared_width=128)
MODELS = {
    "short-window": replace(FLINT, sliding_window=65),
    "window-past-padding": replace(FLINT, sliding_window=257),
    # A saved state of this one is large enough for the staged copy from a GPU.
    "no-window": replace(PRESETS["llama-tiny"], **SMALL | {"kv_heads": 2, "head_width": 128}, layers=2),
}


@pytest.fixture(scope="module")
def traces(host, tmp_path_factory):
    """A function from a model's name, a build and environment variables to the traces of workloads.py."""
    folder = tmp_path_factory.mktemp("patches")

    @cache
    def trace(name, build, **variables):
        model = folder / f"{name}.gguf"
        if not model.exists():
            synthesize(MODELS[name], model)
        # On a GPU, windows that reorder sums would hide what the patches do.
        variables |= {"GGML_FLASHRT_NO_BATCHED": "1"} | python_path()
        command = [sys.executable, Path(__file__).with_name("workloads.py"), build, model]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout)

    return trace


def assert_same(stock, patched):
    assert stock and patched.keys() == stock.keys()
    for case, trace in stock.items():
        assert patched[case] == trace, case


@pytest.mark.parametrize("model", MODELS)
def test_patched_matches_stock(host, traces, model):
    assert_same(traces(model, host.stock), traces(model, host.flashrt))


def test_switched_off_matches_stock(host, traces):
    assert_same(traces("short-window", host.stock), traces("short-window", host.flashrt, GGML_CUDA_FLASHRT_DISABLE="1"))
