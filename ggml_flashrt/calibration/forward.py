"""Running samples through a model, under one of the probe's evaluation callbacks."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from ggml_flashrt.calibration.samples import Sample
from ggml_flashrt.checks.identity.worker import THREADS, batches
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import Model

Tokens = Sequence[int]
Item = TypeVar("Item")

STEP = 128  # tokens a batch; each gets logits, or the host would skip its last layer and the head


@dataclass(frozen=True)
class Runner:
    loaded: binding.Model
    probe: Probe

    def tokenize(self, samples: Sequence[Sample], length: int, noun: str = "sample") -> list[Tokens]:
        """The first `length` tokens of each sample."""
        texts = [(self.loaded.tokenize(sample) if isinstance(sample, str) else sample)[:length] for sample in samples]
        size = self.loaded.n_vocab
        for number, tokens in enumerate(texts, 1):
            if not tokens or min(tokens) < 0 or max(tokens) >= size:
                raise UserError(f"{noun} {number} does not fit the vocabulary; give token ids from 0 to {size - 1}.")
        return texts

    @contextmanager
    def steps(self, tokens: Tokens, callback: str, state: ctypes.Structure) -> Iterator[Iterator[np.ndarray]]:
        """The logits of each step, which are valid until the next."""
        with self.loaded.context(
            cb_eval=ctypes.cast(self.probe.library[callback], self.loaded.llama.ggml_backend_sched_eval_callback),
            cb_eval_user_data=ctypes.addressof(state),
            n_ctx=max(len(tokens), STEP),
            n_batch=STEP,
            n_ubatch=STEP,
            n_threads=THREADS,
            n_threads_batch=THREADS,
        ) as context:
            yield map(context.decode, batches(tokens, STEP))


@contextmanager
def open_runner(builds: Builds, model: Model) -> Iterator[Runner]:
    llama = binding.load_binding(builds, builds.flashrt)
    # The emulation reads the weights, which it cannot do once the CPU backend has repacked them.
    with binding.load_model(llama, model.files[0], use_extra_bufts=False) as loaded:
        yield Runner(loaded, Probe(builds.probe))


def progress(items: Sequence[Item], job: str) -> Iterable[Item]:
    return tqdm(items, job, unit="run", delay=2, leave=False)
