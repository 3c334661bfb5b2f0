"""Streaming completions, timed as a client sees them."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from ggml_flashrt.bench.served.loads import PERIOD, Load
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.server import open_request

GREEDY_STREAM = {"temperature": 0, "stream": True, "cache_prompt": False, "ignore_eos": True, "return_tokens": True}
EVENT = b"data: "
OVERRULING = 1000  # more than any two logits differ by


@dataclass(frozen=True)
class Reply:
    # The server streams no id for a token that ends inside a UTF-8 character, so the text is kept too.
    tokens: list[int]
    text: str
    prompt_n: int
    predicted_n: int
    prefill_rate: float  # by the server's clock; the times are by the client's
    first_token_seconds: float
    seconds: float
    drafted: int = 0
    accepted: int = 0

    @property
    def rounds(self) -> int:
        """After the first token, each gives one token more than it accepts."""
        return self.predicted_n - 1 - self.accepted


@dataclass(frozen=True)
class Run:
    """One load on one server, without its warm-ups."""

    replies: list[Reply]
    seconds: float


def run_load(url: str, load: Load, prompts: Sequence[list[int]]) -> Run:
    """Each client sends its next request as soon as its last one ends."""
    send = partial(_complete, url, load)
    clients = ThreadPoolExecutor(load.clients)
    try:
        list(clients.map(send, prompts[: load.warmups]))
        start = perf_counter()
        replies = list(clients.map(send, prompts[load.warmups :]))
        return Run(replies, perf_counter() - start)
    finally:
        clients.shutdown(wait=False, cancel_futures=True)  # after an interrupt, stopping the server ends the rest


def _repetition(passage: list[int]) -> dict[str, object]:
    """Sampling that repeats `passage` with any weights: of its tokens, only the one used longest ago has no penalty."""
    return {
        "logit_bias": [[token, OVERRULING] for token in passage],
        "samplers": ["top_k", "penalties", "temperature"],
        "top_k": len(passage),
        "repeat_last_n": len(passage) - 1,
        "presence_penalty": OVERRULING,
    }


def _complete(url: str, load: Load, prompt: list[int]) -> Reply:
    body = GREEDY_STREAM | {"prompt": prompt, "n_predict": load.generated}
    body |= _repetition(prompt[-PERIOD:]) if load.repeating else {}
    start = perf_counter()
    with open_request(f"{url}/completion", body) as response:
        lines = [(perf_counter() - start, line) for line in response if line.startswith(EVENT)]
    events = [(time, json.loads(line.removeprefix(EVENT))) for time, line in lines if line.endswith(b"\n")]
    seconds, last = events[-1] if events else (0.0, {})
    pieces = [(time, event) for time, event in events[:-1] if event.get("tokens")]
    if not pieces or not last.get("stop"):
        reason = last.get("error", {}).get("message", "no reason given")
        raise UserError(f"a stream ended early ({reason}); check the server's model and flags.")
    timings = last["timings"]
    return Reply(
        tokens=[token for _, event in pieces for token in event["tokens"]],
        text="".join(event["content"] for _, event in pieces),
        prompt_n=timings["prompt_n"],
        predicted_n=timings["predicted_n"],
        prefill_rate=timings["prompt_per_second"],
        first_token_seconds=pieces[0][0],
        seconds=seconds,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
