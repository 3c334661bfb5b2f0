"""Rolling back drafts of several sequences, in a batch that a hybrid cuts into ubatches. Stock loses states there."""

from pathlib import Path
from random import Random
from types import ModuleType

import numpy as np
import pytest

from ggml_flashrt.host.binding import load_model
from ggml_flashrt.models.synth import synthesize
from kit.drafting import SMALL_HYBRID

SEQUENCES, DRAFTED = 5, 3
SETTINGS = {"n_ctx": 256 * SEQUENCES, "n_seq_max": SEQUENCES, "n_rs_seq": DRAFTED, "n_threads": 1, "n_threads_batch": 1}
ROUNDING = 0.1  # of a row's norm, which batches of other sizes stay far below


@pytest.mark.parametrize("unified", [True, False])
def test_each_sequence_goes_on_as_it_would_alone(llama: ModuleType, tmp_path: Path, unified: bool) -> None:
    synthesize(SMALL_HYBRID, tmp_path / "model.gguf")
    random, errors = Random(0), []
    with (
        load_model(llama, tmp_path / "model.gguf") as model,
        model.context(kv_unified=unified, **SETTINGS) as together,
        model.context(kv_unified=unified, **SETTINGS) as alone,
    ):
        for _ in range(30):
            order = random.sample(range(SEQUENCES), SEQUENCES - 1)
            steps = {sequence: random.choices(range(300, 500), k=random.choice((2, 4, 4, 9))) for sequence in order}
            owners = [sequence for sequence, tokens in steps.items() for _ in tokens]
            rows = together.decode([token for tokens in steps.values() for token in tokens], sequences=owners)
            for sequence, tokens in steps.items():
                wanted = alone.decode(tokens, sequences=[sequence] * len(tokens))
                errors.append(np.linalg.norm(rows[np.equal(owners, sequence)] - wanted) / np.linalg.norm(wanted))
                rejected = random.randrange(len(tokens)) if len(tokens) <= 1 + DRAFTED else 0
                for context in (together, alone):
                    context.positions[sequence] -= rejected
                    memory = llama.llama_get_memory(context.handle)
                    assert llama.llama_memory_seq_rm(memory, sequence, context.positions[sequence], -1)
    assert max(errors) < ROUNDING
