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
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.synth import synthesize

SMALL = {"width": 64, "heads": 2, "kv_heads": 1, "head_width": 64, "ffn_width": 64, "vocab": 512}
FLINT = replace(PRESETS["flint-tiny"], **SMALL, experts=8, experts_used=2, expert_width=64, shared_width=128)
MODELS = {
    "short-window": replace(FLINT, sliding_window=65),
    "window-past-padding": replace(FLINT, sliding_window=257),
    # A saved state of this one is large enough for the staged copy from a GPU.
    "no-window": replace(PRESETS["llama-tiny"], **SMALL | {"kv_heads": 2, "head_width": 128}, layers=2),
}
EXPERTS = {"experts": 8, "experts_used": 2, "expert_width": 64}
FAMILIES = {
    "qwen35": replace(ALL_PRESETS["qwen35-27b-tiny"], **SMALL, state_heads=2, state_groups=1),
    "qwen35moe": replace(
        ALL_PRESETS["qwen35-35b-tiny"], **SMALL, **EXPERTS, shared_width=64, state_heads=2, state_groups=1
    ),
    "nemotron": replace(
        ALL_PRESETS["nemotron-30b-tiny"], **SMALL, **EXPERTS, shared_width=64, state_heads=2, state_groups=1
    ),
    "gemma4": replace(
        ALL_PRESETS["gemma4-26b-tiny"], **SMALL | {"heads": 8, "kv_heads": 4}, **EXPERTS, sliding_window=300
    ),
}
GROWING = [
    "qwen35moe f16",
    "qwen35moe q8_0",
    "qwen35 q4_0 remote",
    "qwen35 bf16",
    "nemotron f16",
    "nemotron q8_0,f16",
    "gemma4 f16",
    "gemma4 q8_0",
    "short-window q4_0",
]


@pytest.fixture(scope="module")
def traces(host, tmp_path_factory):
    """A function from a model's name, a build, a script's other arguments and environment variables to its output."""
    folder = tmp_path_factory.mktemp("patches")

    @cache
    def trace(name, build, *arguments, script="workloads.py", **variables):
        model = folder / f"{name}.gguf"
        if not model.exists():
            synthesize((MODELS | FAMILIES)[name], model)
        # On a GPU, windows that reorder sums would hide what the patches do.
        variables |= {"GGML_FLASHRT_NO_BATCHED": "1"} | python_path()
        command = [sys.executable, Path(__file__).with_name(script), build, model, *arguments]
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


@pytest.fixture
def grown(traces):
    """A function from an entry of GROWING and a build to the traces of growth.py, and to its counts of graphs."""

    def grow(entry, build, **variables):
        name, *arguments = entry.split()
        results = traces(name, build, *arguments, script="growth.py", **variables)
        return [{case: result[key] for case, result in results.items()} for key in ("trace", "built")]

    return grow


@pytest.mark.parametrize("entry", GROWING)
def test_a_growing_cache_matches_stock(host, grown, entry):
    (stock, _), (patched, _) = grown(entry, host.stock), grown(entry, host.flashrt)
    assert_same(stock, patched)
    assert ("images-unified" in stock) == entry.startswith("qwen35")


@pytest.mark.parametrize("entry", GROWING)
def test_a_growing_cache_builds_no_graph(host, grown, entry):
    (_, stock), (_, patched) = grown(entry, host.stock), grown(entry, host.flashrt)
    assert all(stock.values()), stock
    assert not any(patched.values()), patched


def test_switched_off_builds_the_graphs_that_stock_does(host, grown):
    entry = "qwen35moe q8_0"
    assert grown(entry, host.flashrt, GGML_CUDA_FLASHRT_DISABLE="1") == grown(entry, host.stock)
