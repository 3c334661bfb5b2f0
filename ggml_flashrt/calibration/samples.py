"""Calibration data: reading documents, and choosing samples from them."""

import json
import operator
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ggml_flashrt.errors import UserError
from ggml_flashrt.text import read_text_file

Sample = str | Sequence[int]  # text, or token ids
Item = TypeVar("Item")

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
PIECE_CHARACTERS_A_TOKEN = 4  # pieces are cut by characters, so that a cache hit needs no tokenizer


def read_documents(path: Path) -> list[str]:
    """A text file is one document. JSON Lines has one a line."""
    text = read_text_file(path)
    if path.suffix.lower() not in JSON_LINES_SUFFIXES:
        return [text]
    lines = enumerate(text.split("\n"), 1)  # splitlines would also cut at U+2028 inside a string
    documents = [_document(line, f"line {number} of {path}") for number, line in lines if line.strip()]
    if not any(document.strip() for document in documents):
        raise UserError(f"every document in {path} is empty; give a file with some text.")
    return documents


def _document(line: str, place: str) -> str:
    fix = 'write one string or one {"text": "..."} a line.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place} is not JSON ({error.msg}); {fix}") from error
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise UserError(f"{place} has no text; {fix}")
    return text


def stratified_samples(
    documents: Iterable[str], count: int, sequence_length: int, excluded: Container[Sample] = ()
) -> list[str]:
    """`count` pieces, evenly spaced in evenly spread documents; fewer only if the documents have no more."""
    size = sequence_length * PIECE_CHARACTERS_A_TOKEN
    cut = [pieces for document in documents if (pieces := _pieces(document, size, excluded))]
    return [cut[document][piece] for document, piece in stratify([len(pieces) for pieces in cut], count)]


def stratify(lengths: Sequence[int], count: int) -> list[tuple[int, int]]:
    """`count` places, as a group's index and a position in it. The groups have `lengths`, none of which is 0."""
    if count >= sum(lengths):
        return [(group, position) for group, length in enumerate(lengths) for position in range(length)]
    strata = min(len(lengths), max(count // 2, 3, count // max(lengths)), count)
    while strata < len(lengths) and sum(spread(lengths, strata)) < count:
        strata += 1  # short groups cannot fill their shares
    chosen = spread(range(len(lengths)), strata)
    turns = (group for turn in range(max(lengths)) for group in chosen if turn < lengths[group])
    taken = Counter(islice(turns, count))
    return [(group, position) for group in chosen for position in spread(range(lengths[group]), taken[group])]


def _pieces(document: str, size: int, excluded: Container[Sample]) -> list[str]:
    pieces = (document[start : start + size] for start in range(0, len(document), size))
    return [piece for piece in pieces if piece.strip() and piece not in excluded]


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """The middle item of each of `count` equal parts."""
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]


def take_samples(samples: Iterable[Sample], limit: int, noun: str = "sample") -> list[Sample]:
    """The first `limit` samples, checked. A string is one sample."""
    source = [samples] if isinstance(samples, str) else samples
    taken = [_checked(sample, f"{noun} {number}") for number, sample in enumerate(islice(source, limit), 1)]
    if not taken:
        raise UserError(f"there are no {noun}s; give at least one text or list of token ids.")
    return taken


def _checked(sample: Sample, label: str) -> Sample:
    if isinstance(sample, str):
        # JSON can hold half of a surrogate pair, which UTF-8 cannot.
        sample = sample.encode(errors="replace").decode() if sample.strip() else ""
    else:
        try:
            sample = [operator.index(token) for token in sample]
        except TypeError as error:
            raise UserError(f"{label} is neither text nor whole token ids; give one of those.") from error
    if not sample:
        raise UserError(f"{label} is empty; leave it out.")
    return sample
