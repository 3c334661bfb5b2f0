"""Requests that take a server through each host patch. Each function returns what must not depend on the build."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ggml_flashrt.gates.protocols import LlamaServer, ServerFailure, fixed_prompt
from ggml_flashrt.host.server import POLL_SECONDS

SLOTS = 4  # the fewest that sample on several threads
PADDING = 256  # the cache grows by this many cells
STEPS = 12
FIELDS = {"n_predict": STEPS, "seed": 1, "cache_prompt": False, "return_tokens": True, "ignore_eos": True}
LOGITS = {"temperature": 0, "n_probs": 5}
CANDIDATES = {"n_probs": 64, "post_sampling_probs": True, "top_p": 1, "min_p": 0}


@dataclass(frozen=True)
class Request:
    name: str
    send: Callable[[LlamaServer], object]
    patches: tuple[str, ...]  # the numbers of those that it reaches
    gpu_patches: tuple[str, ...] = ()  # and of those whose code runs only beside a GPU


def _complete(server: LlamaServer, prompt: object, **fields: object) -> list[dict[str, Any]]:
    """An answer for each prompt. Those of one request enter the same batch, so timing decides nothing."""
    answers = server.ask("/completion", FIELDS | {"prompt": prompt} | fields)
    return [
        {
            "tokens": answer["tokens"],
            "probabilities": answer.get("completion_probabilities"),
            "cached": answer["timings"]["cache_n"],
            "drafts": [answer["timings"].get(count, 0) for count in ("draft_n", "draft_n_accepted")],
        }
        for answer in (answers if isinstance(answers, list) else [answers])
    ]


def _default(server: LlamaServer) -> object:
    return server.ask("/completion", {"prompt": "Hello", "n_predict": STEPS, "seed": 1})["content"]


def _growing(server: LlamaServer) -> object:
    return [_complete(server, fixed_prompt(cells - STEPS // 2), **LOGITS) for cells in (PADDING, 2 * PADDING)]


def _together(server: LlamaServer) -> object:
    """Unequal lengths on both sides of the sliding window, so that a batch mixes prompts and single tokens."""
    prompts = [fixed_prompt(length, slot) for slot, length in enumerate((3, 120, PADDING - 4, PADDING + 90))]
    return _complete(server, prompts, n_predict=2 * STEPS, logit_bias=[[1000, 4.0]], **CANDIDATES)


def _resumed(server: LlamaServer) -> object:
    """Other prompts take every slot in between, so the state comes back from the prompt cache."""
    prompt = fixed_prompt(2 * PADDING + 40, SLOTS)
    (first,) = _complete(server, prompt, cache_prompt=True, **LOGITS)
    _complete(server, [fixed_prompt(8, SLOTS + 1 + slot) for slot in range(SLOTS)], cache_prompt=True, n_predict=2)
    (second,) = _complete(server, prompt + first["tokens"], cache_prompt=True, **LOGITS)
    if second["cached"] < len(prompt) // 2:
        raise ServerFailure(f"only {second['cached']} of {len(prompt)} tokens came back from the prompt cache")
    return first, second


def _drafted(server: LlamaServer, lengths: Sequence[int] = (PADDING - STEPS,)) -> list[dict[str, Any]]:
    """The text is drawn among a few tokens, so that its n-grams recur. Only some servers draft."""
    few, random = range(1000, 1003), Random(0)
    prompts = [random.choices(few, k=length) for length in lengths]
    evenly = {"samplers": ["top_k", "temperature"], "top_k": len(few), "temperature": 100}
    biases = [[token, 1000.0] for token in few]
    return _complete(server, prompts, n_predict=3 * STEPS, logit_bias=biases, n_probs=5, **evenly)


def _clients(server: LlamaServer) -> object:
    """Timing decides the batches, so a bias decides each client's tokens."""

    def forced(token: int) -> object:
        return _complete(server, [token], logit_bias=[[token, 1000.0]])[0]["tokens"]

    clients = ThreadPoolExecutor(2 * SLOTS)
    try:
        return list(clients.map(forced, range(1000, 1000 + 2 * SLOTS)))
    finally:
        clients.shutdown(wait=False, cancel_futures=True)  # after a failure, stopping the server ends the rest


REQUESTS = (
    Request("default", _default, ("0002", "0007", "0018", "0020"), ("0001", "0009", "0011", "0012", "0019")),
    Request("growing cache", _growing, ("0003", "0004", "0006", "0014"), ("0010",)),
    Request("slots together", _together, ("0005", "0007")),
    Request("resumed", _resumed, ("0013", "0023")),
    Request("drafted", _drafted, ("0017", "0021", "0022")),
    Request("many clients", _clients, ("0008",)),
)


def _backend_samplers(server: LlamaServer) -> Iterator[str]:
    greedy = {"temperature": 0, "samplers": ["temperature", "top_k"]}
    on_cpu, on_backend = (_complete(server, [300], backend_sampling=on, **greedy)[0] for on in (False, True))
    if on_cpu["tokens"] != on_backend["tokens"]:
        yield f"samplers on the backend give {on_backend['tokens']}, and on the CPU {on_cpu['tokens']}"


def _reports_overlay(server: LlamaServer) -> Iterator[str]:
    if "GGML_FLASHRT_NO_BATCHED" not in server.ask("/props").get("flashrt", {}).get("switches", ()):
        yield "/props does not tell the overlay's switches"


def _rollbacks(server: LlamaServer) -> Iterator[str]:
    """Prompts go on in a later ubatch than the drafts between them, at which stock's server of a hybrid aborts."""
    if any(len(answer["tokens"]) != 3 * STEPS for answer in _drafted(server, (8, 400) * SLOTS)):
        yield "slots that draft together end early"


# What stock cannot do. Each is sent to FlashRT alone, and yields problems.
ADDITIONS = {"0015": _backend_samplers, "0016": _reports_overlay, "0024": _rollbacks}
AT_SHUTDOWN = "0025"  # a signal ends each of the gate's servers
PAUSE = "0026"


def across_pause(server: LlamaServer, seen: Path) -> Iterator[str]:
    """The server's command for its first prompt copies its input to `seen`."""
    prompt = fixed_prompt(PADDING)
    before = _complete(server, prompt, **LOGITS)
    deadline = time.monotonic() + server.seconds / 2
    while not seen.exists() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if _complete(server, prompt, **LOGITS) != before:
        yield "the same request is answered otherwise once the model has been loaded again"
    if not seen.exists() or seen.read_text().split() != list(map(str, prompt)):
        yield "the command did not get the first prompt"
