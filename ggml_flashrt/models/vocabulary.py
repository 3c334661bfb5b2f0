"""A made-up SentencePiece vocabulary of any size, which accepts all text."""

import heapq
import string
from collections.abc import Iterator
from itertools import islice
from math import log

from gguf import Keys, TokenType

from ggml_flashrt.models.metadata import Metadata, encode

_SPACE = "\u2581"
_LETTERS = "etaoinsrhldcumfpgwybvkxjqz"  # most frequent in English first
_FIXED_TOKENS = [
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
    # Random weights emit stray bytes. Those above ASCII print as their names, so that output is always valid UTF-8.
    *((f"<0x{byte:02X}>", TokenType.BYTE if byte < 0x80 else TokenType.NORMAL) for byte in range(256)),
    *((char, TokenType.NORMAL) for char in _SPACE + string.ascii_letters + string.digits + string.punctuation),
]
MIN_VOCAB = len(_FIXED_TOKENS)


def vocabulary(size: int) -> Metadata:
    tokens = _FIXED_TOKENS + [(piece, TokenType.NORMAL) for piece in islice(_pieces(), size - MIN_VOCAB)]
    return {
        Keys.Tokenizer.MODEL: encode("llama"),
        Keys.Tokenizer.LIST: encode([text for text, _ in tokens]),
        Keys.Tokenizer.TOKEN_TYPE: encode([kind.value for _, kind in tokens]),
        Keys.Tokenizer.SCORES: encode([-float(rank) for rank in range(size)]),
        Keys.Tokenizer.UNK_ID: encode(0),
        Keys.Tokenizer.BOS_ID: encode(1),
        Keys.Tokenizer.EOS_ID: encode(2),
        Keys.Tokenizer.ADD_BOS: encode(True),
    }


def _pieces() -> Iterator[str]:
    """Runs of letters, with and without a leading space, likeliest first. Each extends an earlier one by a letter."""
    costs = [log(8) + 0.13 * rank for rank in range(len(_LETTERS))]
    # An entry stands for `stem` plus the letter of that rank. Taking it offers the next letter and a longer piece.
    queue = [(costs[0], _SPACE, 0), (costs[0], "", 0)]
    heapq.heapify(queue)
    while True:
        cost, stem, rank = heapq.heappop(queue)
        piece = stem + _LETTERS[rank]
        if stem:
            yield piece
        heapq.heappush(queue, (cost + costs[0], piece, 0))
        if rank + 1 < len(_LETTERS):
            heapq.heappush(queue, (cost - costs[rank] + costs[rank + 1], stem, rank + 1))
