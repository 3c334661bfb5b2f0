"""What to ask of a server, and the flags that give it room."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.server import gpu_flags
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import integer

LONG_PROMPT = 4096  # beyond this, requests get fewer as prompts get longer
FEWEST_REQUESTS = 3
PERIOD = 64  # tokens, of a text that repeats
CONTEXT_STEP = 256  # the host pads each slot's context to this


@dataclass(frozen=True)
class Load:
    clients: int
    length: int  # prompt tokens of each request
    generated: int
    warmups: int
    requests: int  # of all clients together
    drafter: str = ""  # what drafts the server's tokens, if anything does
    repeating: bool = False  # the prompt ends in a passage that repeats, and the answer must go on repeating it

    @property
    def tokens(self) -> int:
        return self.length + self.generated

    def __str__(self) -> str:
        return f"{self.clients} x {self.length:,} tokens"


@dataclass(frozen=True)
class Sweep:
    name: str
    flags: tuple[str, ...]  # the same in every leg
    loads: tuple[Load, ...]


def length_sweep(lengths: Sequence[int], generated: int, warmups: int, requests: int, flags: Sequence[str]) -> Sweep:
    """One client, on the server's default slots."""

    def fewer(count: int, least: int, length: int) -> int:
        return min(count, max(least, count * LONG_PROMPT // length))

    loads = [Load(1, n, generated, fewer(warmups, 1, n), fewer(requests, FEWEST_REQUESTS, n)) for n in lengths]
    return Sweep("lengths", _flags(_slot_context(loads), *flags), tuple(loads))


def client_sweep(clients: Sequence[int], length: int, generated: int, rounds: int, flags: Sequence[str]) -> Sweep:
    """A slot for each client. One round warms the server up."""
    loads = [Load(count, length, generated, count, count * rounds) for count in clients]
    slots = max(clients)
    return Sweep("clients", _flags(slots * _slot_context(loads), "-np", str(slots), *flags), tuple(loads))


def require_fit(model: Model, sweep: Sweep) -> None:
    """The server gives no slot more context than the model was trained with."""
    longest = max(sweep.loads, key=lambda load: load.tokens)
    context = integer(model.metadata, f"{model.architecture}.context_length", 0)
    if 0 < context <= longest.tokens:
        raise UserError(
            f"the model's context of {context:,} cannot hold {longest.length:,} + {longest.generated:,} tokens; "
            "give shorter prompts or a smaller -n."
        )


def _slot_context(loads: Sequence[Load]) -> int:
    return (max(load.tokens for load in loads) // CONTEXT_STEP + 1) * CONTEXT_STEP


def _flags(context: int, *others: str) -> tuple[str, ...]:
    return (*gpu_flags(context), *others)
