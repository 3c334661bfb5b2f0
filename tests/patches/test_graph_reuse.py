"""A graph outlives the growth of its cache, which stock answers with a new one."""

import pytest

from ggml_flashrt.host.binding import load_model


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("family", ["flint", "llama"])
def test_only_the_first_token_builds_a_graph(llama, tiny_model, family, unified):
    settings = {"n_ctx": 512, "kv_unified": unified, "n_threads": 1, "n_threads_batch": 1}
    with load_model(llama, tiny_model(family)) as model, model.context(**settings) as context:
        context.decode([1] * 250, logits=False)
        for _ in range(12):  # the cache is padded to 256 cells
            context.decode([1])
        assert llama.llama_perf_context(context.handle).n_reused == 11
