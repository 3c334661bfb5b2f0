"""Scenarios for recurrent states and quantized caches. Each yields logits, and asserts that it did what it says.

Each has steps of one token, and one of 4 to 128 for the host reference.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ggml_flashrt.host.binding import load_binding, load_model
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.models.presets import Preset
from kit.chat import Chat, same
from kit.trials import TRIAL_MARK

Open = Callable[..., AbstractContextManager[Chat]]  # takes fields of llama_context_params
Logits = Iterator[np.ndarray]
CHECKPOINT, ON_DEVICE = 1, 2  # llama_state_seq_flags
ONWARD = (1, 1, 1, 5)


@dataclass(frozen=True)
class Play:
    scenario: Callable[[Open], Logits]
    preset: Preset
    cache: KvCache = F16_CACHE
    unified: bool = False


def play_each(plays: list[tuple[Play, Path]], build: Path) -> list[np.ndarray]:
    """Each gets its own part of the log."""
    llama, results = load_binding(build), []
    for play, path in plays:
        print(f"\n{TRIAL_MARK}{play.scenario.__name__}", file=sys.stderr, flush=True)
        with load_model(llama, path) as model:
            sizes = {"n_ctx": 1024, "n_batch": 256, "n_ubatch": 256, "kv_unified": play.unified}
            results.append(np.concatenate([*play.scenario(partial(Chat.open, model, **sizes | play.cache.settings))]))
    return results


def drafts_of_each_width(open_chat: Open) -> Logits:
    """The next step starts from the oldest state that a step kept, from one between, or from the last."""
    with open_chat(n_rs_seq=15) as chat:
        yield chat.feed(20, 1, 1, 1)  # more tokens than states are kept
        for width in range(1, 17):
            for rejected in sorted({width - 1, width // 3}):
                yield chat.feed(width)
                chat.reject(rejected)
            yield chat.feed(1)


def drafts_of_one_width(open_chat: Open) -> Logits:
    """A captured graph is replayed from another state each time."""
    with open_chat(n_rs_seq=3) as chat:
        for rejected in (0, 3, 1, 2, 3, 0, 2):
            yield chat.feed(4)
            chat.reject(rejected)
        yield chat.feed(*ONWARD)


def drafts_of_several_sequences(open_chat: Open) -> Logits:
    """Each sequence goes back by another count. Sequence 1 then waits with its rollback while the others go on."""
    with open_chat(n_rs_seq=3, n_seq_max=3) as chat:
        for turn in range(4):
            yield chat.feed([0] * 4 + [1] * 4 + [2] * 4)
            for sequence in range(3):
                chat.reject((turn + sequence) % 4, sequence)
        yield chat.feed([2], [0], [2], [1], [0, 1, 2])


def saved_and_restored(open_chat: Open) -> Logits:
    """Into the same slot, and into another whose state is in use. The second save has a rollback pending."""
    with open_chat(n_rs_seq=3, n_seq_max=2) as chat:
        yield chat.feed([1] * 6, 9, 1, 1)
        for rejected in (0, 2):
            yield chat.feed(4)
            chat.reject(rejected)
            saved, first = chat.save(), chat.feed(*ONWARD)
            chat.restore(saved)
            assert same(first, chat.feed(*ONWARD)), "the restored sequence went on otherwise"
            chat.restore(saved, 1)
            yield from (first, chat.feed([1], [1], [0, 1]))


def rewound_to_checkpoints(open_chat: Open) -> Logits:
    """The checkpoints follow a prefill in two ubatches, a few tokens, and one token."""
    with open_chat(n_ubatch=130) as chat:
        marks = []
        for batch, flags in ((135, CHECKPOINT), (6, CHECKPOINT), (1, CHECKPOINT | ON_DEVICE)):
            yield chat.feed(batch)
            marks.append((chat.save(flags=flags), chat.feed(*ONWARD)))
        for saved, first in reversed(marks):
            chat.restore(saved)
            assert same(first, chat.feed(*ONWARD)), "the rewound sequence went on otherwise"
            yield first


def forks(open_chat: Open) -> Logits:
    """Copies share one state until they step: together, a copy before its source, and a source before its copy."""
    with open_chat(n_seq_max=4) as chat:
        yield chat.feed(9, 1)
        for copy in (1, 2, 3):
            chat.fork(0, copy)
        yield chat.feed([0, 1, 2, 3], [0, 1, 2, 3])
        chat.fork(2, 0)
        yield chat.feed([0], [0], [2], [2])
        chat.fork(1, 3)
        yield chat.feed([1], [1], [3], [3])
        chat.fork(3, 2)
        yield chat.feed([2] * 3 + [3] * 3, [0, 1, 2, 3])


def new_sequences(open_chat: Open) -> Logits:
    """Those that start together read one cell of zeros, which one of them writes. Later ones get used cells."""
    with open_chat(n_seq_max=4) as chat:
        first = chat.feed([0, 1, 2, 3], [0, 1, 2, 3])
        for batch in ([0, 1, 2, 3], [1] * 3 + [2] * 3 + [3] * 3, [1] * 2 + [2] * 5 + [3], [1], [3]):
            for sequence in (1, 3):
                chat.drop(0, sequence=sequence)
            yield chat.feed(batch, [0, 1, 2, 3])
        for sequence in range(4):
            chat.drop(0, sequence=sequence)
        assert same(first, chat.feed([0, 1, 2, 3], [0, 1, 2, 3])), "a sequence left a trace in its cell"
        yield first


def changing_company(open_chat: Open) -> Logits:
    """The host gathers a batch's states in adjacent cells, and so also moves those of sequences that wait."""
    random = np.random.default_rng(0)
    with open_chat(n_seq_max=5) as chat:
        yield chat.feed([3] * 4, [0] * 4, [4] * 4, [1] * 4, [2] * 4)  # cells are not in the order of sequences
        for count, tokens in zip((2, 2, 2, 1, 3, 3, 3, 1, 5, 2, 1, 4) * 2, [1] * 12 + [2] * 12, strict=True):
            start = random.integers(6 - count)
            yield chat.feed(np.arange(start, start + count).repeat(tokens).tolist())
        yield chat.feed([4, 0, 2], [3, 1], [4, 3, 2, 1, 0])


def context_shift(open_chat: Open) -> Logits:
    """The host decodes K, undoes its rotation, moves it and stores it again. New tokens fill the gap."""
    with open_chat() as chat:
        yield chat.feed(24, 1, 1, 1)
        for _ in range(2):
            chat.drop(4, 12)
            yield chat.feed(*ONWARD, 9)


def slots_past_the_window(open_chat: Open) -> Logits:
    """For a sliding window of 32, whose 256 cells are used again. In a unified cache the slots share them."""
    with open_chat(n_seq_max=3, n_ctx=1536, n_ubatch=130) as chat:
        yield chat.feed([1] * 30, [2] * 36, 130, 122)
        for _ in range(3):
            yield chat.feed([0, 1, 2], [0], [1], [2], [0] * 2 + [1] * 2 + [2] * 2)


def stocks_own_spread(open_chat: Open) -> Logits:
    """The same tokens one by one, in small batches, and in one."""
    with open_chat() as chat:
        for size in (1, 12, 120):
            yield chat.again(*[size] * (120 // size))
