"""The patched llama-server against stock: the same tokens and sampling probabilities."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection

import gguf
import pytest

from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize

# The vocabulary ends in a partial block of the sampler's scan.
MODEL = replace(
    PRESETS["llama-tiny"], layers=1, width=64, heads=2, kv_heads=1, head_width=64, ffn_width=64, vocab=20_200,
    head_type="F32",
)  # fmt: skip
PREDICTED = 24
REQUEST = {"prompt": [5, 700, 2000], "n_predict": PREDICTED, "seed": 1, "cache_prompt": False, "return_tokens": True}
EVERY_CANDIDATE = {"n_probs": 64, "post_sampling_probs": True, "top_p": 1, "min_p": 0, "ignore_eos": True}
SAMPLING = {
    "default": {},
    "greedy": {"temperature": 0},
    "top-40": EVERY_CANDIDATE,
    "top-1": EVERY_CANDIDATE | {"top_k": 1},
    "top-500": EVERY_CANDIDATE | {"top_k": 500},
    "no-top-k": EVERY_CANDIDATE | {"top_k": 0},
    "biased": EVERY_CANDIDATE | {"logit_bias": [[3, 9.0], [12_345, 8.0], [20_199, 7.5], [900, False]]},
    "biased-twice": EVERY_CANDIDATE | {"logit_bias": [[12_345, 4.0], [12_345, 4.0]]},
    "penalties": EVERY_CANDIDATE | {"presence_penalty": -5.0},
    "top-k-last": EVERY_CANDIDATE | {"samplers": ["top_p", "top_k"], "top_p": 0.01},
    "grammar": {"grammar": "root ::= [a-f]+"},
}


@pytest.fixture(scope="module", params=["distinct-logits", "tied-logits"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model.gguf"
    synthesize(MODEL, path)
    if request.param == "tied-logits":
        head = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "output.weight").data
        head[MODEL.vocab // 2 :] = head[: MODEL.vocab // 2]
        head.flush()
    return path


@contextmanager
def server(build, model):
    """A function that posts one completion request to a running server, and returns the body of its answer."""
    command = [build / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", "0", "-t", "1", "-np", "8"]
    environment = os.environ | {"GGML_FLASHRT_NO_BATCHED": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, env=environment, **output) as process, ThreadPoolExecutor(1) as drain:
        try:
            address = next(found for line in process.stdout if (found := re.search(r"listening on http://(\S+)", line)))
            drain.submit(process.stdout.read)

            def complete(**fields):
                with closing(HTTPConnection(address[1], timeout=120)) as client:
                    client.request("POST", "/completion", json.dumps(REQUEST | fields))
                    response = client.getresponse()
                    body = response.read()
                    assert response.status == 200, body
                    return body

            yield complete
        finally:
            process.kill()


def sampled(build, model):
    with server(build, model) as complete:
        answers = {name: json.loads(complete(id_slot=0, **fields)) for name, fields in SAMPLING.items()}
        # A bias against the likeliest tokens must bring others into the top k.
        likeliest = answers["top-40"]["completion_probabilities"][0]["top_probs"][:20]
        demoted = [[token["id"], -50.0] for token in likeliest]
        answers["demoted"] = json.loads(complete(id_slot=0, top_k=5, logit_bias=demoted, **EVERY_CANDIDATE))
    return {name: (answer["tokens"], answer.get("completion_probabilities")) for name, answer in answers.items()}


def test_sampling_matches_stock(host, model):
    stock, patched = sampled(host.stock, model), sampled(host.flashrt, model)
    for name, (tokens, probabilities) in stock.items():
        assert tokens and patched[name] == (tokens, probabilities), name


def test_slots_that_sample_together_match_stock(host, model):
    def together(build):
        prompts = [[5, 700 + slot] for slot in range(8)]
        with server(build, model) as complete:
            answers = [json.loads(complete(prompt=prompts, **SAMPLING[name])) for name in ("biased", "penalties")]
        return [[(slot["tokens"], slot["completion_probabilities"]) for slot in answer] for answer in answers]

    stock = together(host.stock)
    assert len({tuple(tokens) for tokens, _ in stock[0]}) == 8
    assert together(host.flashrt) == stock


def test_every_streaming_client_gets_its_own_tokens(host, tiny_model):
    def stream(token):
        body = complete(stream=True, logit_bias=[[token, 1000.0]])
        events = [json.loads(line.removeprefix(b"data: ")) for line in body.splitlines() if line.startswith(b"data: ")]
        return [token for event in events if not event["stop"] for token in event["tokens"]]

    forced = range(1000, 1012)
    with server(host.flashrt, tiny_model("llama")) as complete, ThreadPoolExecutor(len(forced)) as clients:
        assert list(clients.map(stream, forced)) == [[token] * PREDICTED for token in forced]
