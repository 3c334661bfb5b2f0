"""Teacher-forcing a text through one build, in a process of its own, and saving the logits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml_flashrt.checks.identity.worker import CHARACTERS_A_TOKEN, THREADS, batches
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.binding import load_binding, load_model

FILL_BATCH = 512


@dataclass(frozen=True)
class Job:
    model: Path
    text: str
    context: int
    positions: int  # the last of the context, whose logits are saved
    step: int  # tokens a batch at those positions


def save_logits(job: Job, out: Path, build: Path) -> np.ndarray:
    """Write the logits to `out` as raw f32, and return the tokens."""
    with load_model(load_binding(build), job.model) as model:
        # One more than the context, to score the last position's prediction.
        tokens = model.tokenize(job.text[: (job.context + 1) * CHARACTERS_A_TOKEN])[: job.context + 1]
        if len(tokens) <= job.context:
            raise UserError(f"the text has {len(tokens):,} of the {job.context + 1:,} tokens needed")
        depth, batch_size = job.context - job.positions, max(FILL_BATCH, job.step)
        sizes = {"n_ctx": max(job.context, batch_size), "n_batch": batch_size, "n_ubatch": batch_size}
        with (
            model.context(**sizes, n_threads=THREADS, n_threads_batch=THREADS) as context,
            out.open("wb") as logits,
        ):
            for batch in batches(tokens[:depth], FILL_BATCH):
                context.decode(batch, logits=False)
            for batch in batches(tokens[depth:-1], job.step):
                logits.write(context.decode(batch).data)
    return np.array(tokens)
