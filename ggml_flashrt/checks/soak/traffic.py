"""What the soak's clients ask. The seed and a client's number decide all of its requests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from ggml_flashrt.host.server import request_json
from ggml_flashrt.text import mixed_text

CORPUS_CHARACTERS = 200_000
FOLLOW_UP_TOKENS = 8
SHORTEST_FOLLOWED = 64  # so that a follow-up is mostly the prompt before it
SPARE_TOKENS = 256  # for the follow-up, a chat template, and text that splits otherwise where it was cut


@dataclass(frozen=True)
class Traffic:
    clients: int
    longest: int  # prompt tokens
    generated: int
    seed: int

    @property
    def request_tokens(self) -> int:
        """The context that the largest request needs."""
        return self.longest + self.generated + SPARE_TOKENS


@dataclass(frozen=True)
class Request:
    kind: str  # fresh, follow-up or cancelled
    prompt: str
    generated: int
    chat: bool
    stream: bool
    temperature: float
    seed: int
    cancel_after: int | None = None  # chunks of the stream


def read_corpus(url: str) -> list[str]:
    """The built-in text, cut into the server's tokens.

    Those that are part of a character are left out. They come as bytes or as their names, and a name is several tokens.
    """
    text = mixed_text()[:CORPUS_CHARACTERS]
    tokens = request_json(f"{url}/tokenize", {"content": text, "with_pieces": True})["tokens"]
    pieces = [token["piece"] for token in tokens if isinstance(token["piece"], str)]
    whole = {piece for piece in set(pieces) if piece in text}
    return [piece for piece in pieces if piece in whole]


def rounds(traffic: Traffic, corpus: Sequence[str], client: int) -> Iterator[list[Request]]:
    """A client's rounds, without end. The first has the largest request, so that warm-up sizes every buffer."""
    random = Random(f"{traffic.seed} {client}")

    def size(least: int, most: int) -> int:
        """Each doubling is as likely as any other."""
        return round(least * (most / least) ** random.random())

    def passage(tokens: int) -> str:
        start = random.randrange(len(corpus))
        return "".join(corpus[(start + offset) % len(corpus)] for offset in range(tokens))

    def fresh(tokens: int) -> Request:
        return Request(
            kind="fresh",
            prompt=passage(tokens),
            generated=size(1, traffic.generated),
            chat=random.choice((False, True)),
            stream=random.choice((False, True)),
            temperature=random.choice((0.0, 0.8)),
            seed=random.randrange(2**31),
        )

    followed = replace(fresh(traffic.longest), generated=traffic.generated)
    while True:
        follow_up = replace(
            fresh(0), kind="follow-up", prompt=followed.prompt + passage(FOLLOW_UP_TOKENS), chat=followed.chat
        )
        cancelled = replace(
            fresh(size(2, traffic.longest)),
            kind="cancelled",
            generated=traffic.generated,
            stream=True,
            cancel_after=size(1, traffic.generated // 4) - 1,
        )
        yield [followed, follow_up, cancelled, fresh(size(2, traffic.longest))]
        followed = fresh(size(SHORTEST_FOLLOWED, traffic.longest))
