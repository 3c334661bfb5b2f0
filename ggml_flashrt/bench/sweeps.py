"""What to measure: runs of the host's benchmark programs, and how to read their output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache

COMMON_ARGUMENTS = ("-ngl", "99", "-fa", "on", "-t", "8")
UBATCH = 512
ROUNDS_TABLE = "Served rounds"  # starts the name of a table of drafted rounds


@dataclass(frozen=True)
class Point:
    """One row of one table, and the work in one of its steps."""

    table: str
    axis: str
    value: int
    tokens: int  # tokens that share one pass over the weights
    sequences: int
    depth: int  # mean tokens in each sequence's cache

    @property
    def is_decode(self) -> bool:
        return self.tokens == self.sequences

    @property
    def unit(self) -> str:
        return "rounds/s" if self.table.startswith(ROUNDS_TABLE) else "tok/s"


Record = dict[str, Any]  # one line of a program's JSONL output


@dataclass(frozen=True)
class Sweep:
    program: str
    arguments: tuple[str, ...]
    records: int  # how many the program must print
    read: Callable[[Record], Iterable[tuple[Point, float]]]  # tokens a second at each point of a record
    warm_ups: int = 0  # the first so many records do not count
    cache: KvCache = F16_CACHE
    # Gives the records for a model, a cache and a build, in the program's place.
    in_process: Callable[[Path, KvCache, Path], list[Record]] | None = None

    def with_cache(self, cache: KvCache) -> "Sweep":
        return replace(self, arguments=self.arguments + cache.flags, cache=cache)

    @property
    def command(self) -> list[str]:
        return [self.program, *self.arguments]


def batched_sweep(sequences: Sequence[int], prompt: int, generated: int, context: int) -> Sweep:
    needed = max(sequences) * (prompt + generated)
    if context < needed:
        raise UserError(
            f"a context of {context} cannot hold {max(sequences)} sequences of {prompt} + {generated} tokens; "
            f"use -c {needed} or more."
        )

    def read(record: Record) -> Iterator[tuple[Point, float]]:
        count = record["pl"]
        yield Point("Batched decode", "sequences", count, count, count, prompt + generated // 2), record["speed_tg"]
        step = min(UBATCH, count * prompt)
        yield Point("Batched prefill", "sequences", count, step, 1, prompt // 2), record["speed_pp"]

    sizes = f"-c {context} -b 2048 -ub {UBATCH} -npp {prompt} -ntg {generated} -npl {_joined(sequences)}"
    return Sweep("llama-batched-bench", _arguments(f"{sizes} --output-format jsonl"), len(sequences), read)


def summary_sweep() -> Sweep:
    """One token, eight sequences and prefill, from one short process. Its first row would be slow, so it runs twice."""
    return replace(batched_sweep([1, 1, 8], prompt=1024, generated=96, context=16384), warm_ups=1)


def depth_sweep(depths: Sequence[int], repetitions: int, generated: int = 128) -> Sweep:
    def read(record: Record) -> Iterator[tuple[Point, float]]:
        depth = record["n_depth"]
        yield Point(f"Decode, tg{generated}", "depth", depth, 1, 1, depth + generated // 2), record["avg_ts"]

    sizes = f"-p 0 -n {generated} -d {_joined(depths)} -r {repetitions}"
    return Sweep("llama-bench", _arguments(f"{sizes} -o jsonl"), len(depths), read)


def prefill_sweep(ubatches: Sequence[int], repetitions: int, prompt: int = 8192) -> Sweep:
    def read(record: Record) -> Iterator[tuple[Point, float]]:
        ubatch = record["n_ubatch"]
        yield Point(f"Prefill, pp{prompt}", "ubatch", ubatch, min(ubatch, prompt), 1, prompt // 2), record["avg_ts"]

    sizes = f"-p {prompt} -n 0 -b {max(2048, *ubatches)} -ub {_joined(ubatches)} -r {repetitions}"
    return Sweep("llama-bench", _arguments(f"{sizes} -o jsonl"), len(ubatches), read)


def prompt_sweep(lengths: Sequence[int], repetitions: int) -> Sweep:
    def read(record: Record) -> Iterator[tuple[Point, float]]:
        length = record["n_prompt"]
        yield (
            Point(f"Prefill, ubatch {UBATCH}", "prompt", length, min(UBATCH, length), 1, length // 2),
            record["avg_ts"],
        )

    sizes = f"-p {_joined(lengths)} -n 0 -b 2048 -ub {UBATCH} -r {repetitions}"
    return Sweep("llama-bench", _arguments(f"{sizes} -o jsonl"), len(lengths), read)


def _arguments(text: str) -> tuple[str, ...]:
    return (*COMMON_ARGUMENTS, *text.split())


def _joined(values: Sequence[int]) -> str:
    return ",".join(map(str, values))
