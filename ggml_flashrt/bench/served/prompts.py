"""Code and chat prompts of an exact number of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from ggml_flashrt.bench.served.loads import PERIOD, Load
from ggml_flashrt.host.server import request_json
from ggml_flashrt.text import code_text, mixed_text

CHARACTERS_A_TOKEN = 6  # a text that falls short is repeated
PASSAGE_CHARACTERS = 4096  # any tokenizer finds a period of different tokens in these
PASSAGE_MARK = "<<passage>>"
QUESTION = f"Here are excerpts from Python's manual and library.\n\n{PASSAGE_MARK}\n\nExplain them to a new programmer."


@dataclass(frozen=True)
class _Source:
    head: list[int]
    text: list[int]
    tail: list[int]

    def prompt(self, number: int, length: int) -> list[int]:
        start = number * length % len(self.text)
        room = max(0, length - len(self.head) - len(self.tail))
        return [*self.head, *islice(cycle(self.text), start, start + room), *self.tail][:length]


def make_prompts(url: str, loads: Sequence[Load]) -> dict[Load, list[list[int]]]:
    """Each load's prompts, warm-ups first: code to continue and a question in the model's chat template, in turn."""

    def tokenize(text: str, start: bool = False, special: bool = False) -> list[int]:
        body = {"content": text, "add_special": start, "parse_special": special}
        return request_json(f"{url}/tokenize", body)["tokens"]

    characters = CHARACTERS_A_TOKEN * max(load.length * (load.warmups + load.requests + 1) // 2 for load in loads)
    chat = request_json(f"{url}/apply-template", {"messages": [{"role": "user", "content": QUESTION}]})["prompt"]
    head, _, tail = chat.partition(PASSAGE_MARK)
    sources = (
        _Source(tokenize("", start=True), tokenize(code_text()[:characters]), []),
        _Source(
            tokenize(head, start=True, special=True), tokenize(mixed_text()[:characters]), tokenize(tail, special=True)
        ),
    )

    # The passage has no token twice. It is the same in every prompt, as a drafter may remember earlier requests.
    passage = list(dict.fromkeys(tokenize(code_text()[:PASSAGE_CHARACTERS])))[:PERIOD]

    def prompt(load: Load, index: int) -> list[int]:
        tokens = sources[index % 2].prompt(index // 2, load.length)
        return tokens[: -2 * PERIOD] + 2 * passage if load.repeating else tokens

    return {load: [prompt(load, index) for index in range(load.warmups + load.requests)] for load in loads}
