from dataclasses import replace

import pytest

from ggml_flashrt.bench.routing import count_experts, format_experts
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize


def test_a_preset_routes_about_uniformly(host, tiny_model):
    one, eight = rows = count_experts(host, check_model(tiny_model("flint")), [1, 8])
    assert (one.measured, one.uniform, one.experts) == (6, 6, 32)
    assert eight.uniform == pytest.approx(25.92, abs=0.01)
    assert eight.measured == pytest.approx(eight.uniform, rel=0.1)
    assert "|1|6.0|6.0|" in format_experts(rows).replace(" ", "")


def test_routing_that_ignores_the_token_shows(host, tmp_path):
    synthesize(replace(PRESETS["flint-tiny"], tied_router_rows=32), tmp_path / "tied.gguf")
    (row,) = count_experts(host, check_model(tmp_path / "tied.gguf"), [8])
    assert row.measured == 6


def test_a_dense_model_has_no_rows(host, tiny_model):
    assert count_experts(host, check_model(tiny_model("llama")), [8]) == []
