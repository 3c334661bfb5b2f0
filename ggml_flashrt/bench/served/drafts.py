"""Sweeps in which the server drafts tokens and verifies them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggml_flashrt.bench.served.loads import Sweep, length_sweep


@dataclass(frozen=True)
class Drafter:
    """Each round drafts the same number of tokens, however unsure the drafter is, so both builds do the same work."""

    name: str
    flags: tuple[str, ...]
    repeating: bool = False  # it drafts nothing unless the text repeats


def mtp_drafter(tokens: int) -> Drafter:
    return Drafter("MTP", ("--spec-type", "draft-mtp", *_always(tokens)))


def model_drafter(tokens: int, path: Path) -> Drafter:
    return Drafter("a draft model", ("--spec-type", "draft-simple", "-md", str(path), "-ngld", "99", *_always(tokens)))


def ngram_drafter(tokens: int) -> Drafter:
    sizes = ("--spec-ngram-mod-n-min", str(tokens), "--spec-ngram-mod-n-max", str(tokens))
    return Drafter("n-grams", ("--spec-type", "ngram-mod", *sizes), repeating=True)


def draft_sweep(drafter: Drafter, depths: Sequence[int], generated: int, requests: int, flags: Sequence[str]) -> Sweep:
    """One client on one slot, after one request of warm-up."""
    plain = length_sweep(depths, generated, 1, requests, ("-np", "1", *drafter.flags, *flags))
    loads = (
        replace(load, requests=requests, drafter=drafter.name, repeating=drafter.repeating) for load in plain.loads
    )
    return Sweep(f"drafts by {drafter.name}", plain.flags, tuple(loads))


def _always(tokens: int) -> tuple[str, ...]:
    return ("--spec-draft-n-max", str(tokens), "--spec-draft-p-min", "0")
