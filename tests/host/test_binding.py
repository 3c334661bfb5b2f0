import numpy as np
import pytest

from ggml_flashrt.host.binding import load_binding, load_model
from ggml_flashrt.host.probe import Probe


@pytest.mark.parametrize(("data", "expected"), [(b"", 0xCBF29CE484222325), (b"foobar", 0x85944171F73967E8)])
def test_the_probe_gives_the_published_fnv1a_hashes(host, data, expected):
    assert Probe(host.probe).fnv1a(np.frombuffer(data, np.uint8)) == expected


def test_a_batch_gives_the_rows_of_single_tokens_in_order(llama, tiny_model):
    with load_model(llama, tiny_model("llama")) as model:
        tokens = model.tokenize("The quick brown fox")[:6]
        with model.context(n_ctx=256) as context:
            together = context.decode(tokens).copy()
        with model.context(n_ctx=256) as context:
            context.decode(tokens[:2], logits=False)
            apart = np.concatenate([context.decode([token]).copy() for token in tokens[2:]])
    assert together.shape == (len(tokens), model.n_vocab)
    nearest = np.linalg.norm(apart[:, None] - together[None], axis=2).argmin(axis=1)
    assert nearest.tolist() == list(range(2, len(tokens)))


@pytest.mark.usefixtures("llama")
def test_a_process_refuses_a_second_build(host):
    with pytest.raises(RuntimeError, match="already loaded"):
        load_binding(host.stock)
