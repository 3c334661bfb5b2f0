"""Running samples through a model."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
from tqdm import tqdm

from ggml_flashrt.calibration.samples import Sample
from ggml_flashrt.checks.identity.worker import THREADS, batches
from ggml_flashrt.checks.soundness import require_varied
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import Model

Tokens = Sequence[int]
Steps = Iterator[np.ndarray]  # the logits of each step of each text, which are valid until the next
Item = TypeVar("Item")

FEW_TOKENS = 4
STEP = 128  # tokens a batch; each gets logits, or the host would skip its last layer and the head


@dataclass(frozen=True)
class Runner:
    loaded: binding.Model
    probe: Probe
    path: Path

    def tokenize(self, samples: Sequence[Sample], length: int, noun: str = "sample") -> list[Tokens]:
        """The first `length` tokens of each sample."""
        texts = [(self.loaded.tokenize(sample) if isinstance(sample, str) else sample)[:length] for sample in samples]
        size = self.loaded.n_vocab
        for number, tokens in enumerate(texts, 1):
            if not tokens or min(tokens) < 0 or max(tokens) >= size:
                raise UserError(f"{noun} {number} does not fit the vocabulary; give token ids from 0 to {size - 1}.")
        return texts

    @contextmanager
    def steps(self, texts: Sequence[Tokens], fp8_file: Path | None = None, **settings: object) -> Iterator[Steps]:
        """The texts share one context, as making one can take longer than a text. `fp8_file` turns FP8 windows on."""

        def run(context: binding.Context) -> Steps:
            for tokens in texts:
                context.clear()
                yield from map(context.decode, batches(tokens, STEP))

        sizes = {"n_ctx": max(STEP, *map(len, texts)), "n_batch": STEP, "n_ubatch": STEP}
        with ExitStack() as stack:
            with patch.dict(os.environ, FRT_FP8=str(fp8_file or 0), FRT_FP8_MIN_TOKENS="2"):
                context = stack.enter_context(
                    self.loaded.context(**sizes, n_threads=THREADS, n_threads_batch=THREADS, **settings)
                )
            yield run(context)

    def require_varied_logits(self, tokens: Tokens) -> None:
        """Constant ones would have a cosine of 1 with any scales."""
        with self.steps([tokens[:FEW_TOKENS]]) as steps:
            require_varied(next(steps), self.path)

    def callback(self, name: str, state: ctypes.Structure) -> dict[str, Any]:
        """The settings that run one of the probe's evaluation callbacks."""
        function = ctypes.cast(self.probe.library[name], self.loaded.llama.ggml_backend_sched_eval_callback)
        return {"cb_eval": function, "cb_eval_user_data": ctypes.addressof(state)}


@contextmanager
def open_runner(builds: Builds, model: Model) -> Iterator[Runner]:
    llama = binding.load_binding(builds.flashrt)
    # The emulation reads the weights, which it cannot do once the CPU backend has repacked them.
    with binding.load_model(llama, model.files[0], use_extra_bufts=False) as loaded:
        yield Runner(loaded, Probe(builds.probe), model.files[0])


def step_count(texts: Sequence[Tokens]) -> int:
    return sum(-(-len(tokens) // STEP) for tokens in texts)


def progress(items: Sequence[Item], job: str) -> Iterable[Item]:
    return tqdm(items, job, unit="run", delay=2, leave=False)
