"""How to ask a host's server. To add a host, write a class like `LlamaServer` and give it a name in `PROTOCOLS`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import isfinite
from typing import Any, Protocol

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.server import request_json


class ServerFailure(Exception):
    """The server is down, slow or answers wrongly. This fails the gate."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    top: list[dict[int, float]]  # at each step, the likeliest tokens and their log-probabilities


class Client(Protocol):
    def describe(self) -> dict[str, str]:
        """What the server tells of its build, model and flags."""

    def complete(self, prompt: list[int], steps: int, top: int) -> Completion:
        """Exactly `steps` greedy tokens, with nothing reused from earlier requests."""


@dataclass(frozen=True)
class LlamaServer:
    url: str
    seconds: float  # for one exchange

    def ask(self, route: str, body: object = None) -> Any:
        """The caller is inside an `exchange`."""
        return request_json(self.url + route, body)

    def describe(self) -> dict[str, str]:
        with exchange(self.url, self.seconds):
            properties = self.ask("/props")
            model = self.ask("/v1/models")["data"][0]["meta"]
            return {
                "build": str(properties["build_info"]),
                "slots": str(properties["total_slots"]),
                "context": str(properties["default_generation_settings"]["n_ctx"]),
                "parameters": str(model["n_params"]),
                "weight_bytes": str(model["size"]),
            }

    def complete(self, prompt: list[int], steps: int, top: int) -> Completion:
        request = {"prompt": prompt, "n_predict": steps, "n_probs": top, "return_tokens": True}
        greedy = {"temperature": 0, "samplers": ["temperature"], "ignore_eos": True, "cache_prompt": False}
        with exchange(self.url, self.seconds):
            answer = self.ask("/completion", request | greedy)
            tokens = [int(token) for token in answer["tokens"]]
            rows = [
                {int(entry["id"]): float(entry["logprob"]) for entry in step["top_logprobs"]}
                for step in answer["completion_probabilities"]
            ]
        if len(tokens) != steps or not rows or not all(row and all(map(isfinite, row.values())) for row in rows):
            raise ServerFailure(f"{self.url} did not give {steps} tokens with finite log-probabilities")
        return Completion(tokens, rows)


PROTOCOLS = {"llama-server": LlamaServer}


def fixed_prompt(length: int, variant: int = 0) -> list[int]:
    return [300 + (37 * position + 101 * variant) % 701 for position in range(length)]


@contextmanager
def exchange(url: str, seconds: float) -> Iterator[None]:
    """An alarm sets the limit, since a socket's timeout starts again with every byte that trickles in."""

    def expire(_number: int, _frame: object) -> None:
        raise ServerFailure(f"{url} did not answer within {seconds:g} s; check the server, or raise --timeout")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except UserError as error:
        raise ServerFailure(error.message) from error
    except (LookupError, TypeError, ValueError) as error:
        raise ServerFailure(f"{url} gave an answer of another shape ({error!r}); check its protocol") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
