"""Hold the rules of `quantize` against the source of the pinned host, so that a new pin cannot break them unseen."""

import re

import pytest

from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.models.selection import SCALED_ARCHITECTURES


@pytest.fixture(scope="module")
def graph_source():
    """The source of an architecture's model class, and of the class whose graph it borrows."""
    src = sdist_dir() / "vendor/llama.cpp/src"
    constants = {
        name: key for key, name in re.findall(r'(LLM_ARCH_\w+), +"(.+?)"', (src / "llama-arch.cpp").read_text())
    }
    classes = dict(re.findall(r"case (LLM_ARCH_\w+):\s+return new (\w+)", (src / "llama-model.cpp").read_text()))
    declarations = (src / "models/models.h").read_text()
    files = [file.read_text() for file in (src / "models").glob("*.cpp")]

    def read(architecture):
        own = classes[constants[architecture]]
        declaration = re.search(rf"^struct {own} .*?^}};", declarations, re.DOTALL | re.MULTILINE)[0]
        related = set(re.findall(r"llama_model_\w+", declaration))
        source = "".join(text for text in files if any(f"{name}::build_arch_graph" in text for name in related))
        assert "t_logits" in source
        return source

    return read


@pytest.mark.parametrize("architecture", sorted(SCALED_ARCHITECTURES))
def test_listed_graphs_never_multiply_past_the_scale(graph_source, architecture):
    # `quantize` gives these weights no scale.
    unscaled = r"ggml_mul_mat *\(ctx0, [\w.\[\]]+\.(per_layer_model_proj|ffn_latent_(up|down)),"
    assert "ggml_mul_mat" not in re.sub(unscaled, "", graph_source(architecture))


def test_the_search_finds_a_graph_that_does(graph_source):
    assert "ggml_mul_mat(ctx0, model.output" in graph_source("deepseek2")
