"""Workloads for the KV cache, traced step by step. A script, because a process can load only one build.

Usage: workloads.py BUILD MODEL, which prints a JSON object from case to trace.
"""

import ctypes
import hashlib
import json
import random
import sys
from pathlib import Path

import numpy as np

from ggml_flashrt.host.binding import load_binding, load_model

SEQUENCES = 6
CELLS_A_SEQUENCE = 768
NO_SLOT = 1


class Session:
    """Several sequences in one context. `trace` has each batch's status, logit hash and cached positions."""

    def __init__(self, model, handle):
        self.llama, self.n_vocab, self.handle = model.llama, model.n_vocab, handle
        self.memory = self.llama.llama_get_memory(handle)
        self.random = random.Random(0)
        self.trace = []

    def length(self, sequence):
        return self.llama.llama_memory_seq_pos_max(self.memory, sequence) + 1

    def decode(self, sequences, shared_with=()):
        """One batch, with a token for each entry of `sequences`."""
        llama = self.llama
        positions = {sequence: self.length(sequence) for sequence in sequences}
        batch = llama.llama_batch_ext_init(self.handle)
        for sequence in sequences:
            index = llama.llama_batch_ext_add_token(batch, sequence, self.random.randrange(self.n_vocab))
            for other in shared_with:
                llama.llama_batch_ext_add_seq(batch, index, other)
            llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama.llama_pos(positions[sequence])))
            llama.llama_batch_ext_set_output_logits(batch, index, True)
            positions[sequence] += 1
        return self.process(batch, len(sequences))

    def process(self, batch, rows):
        """Runs and frees a batch, all of whose `rows` are outputs."""
        llama = self.llama
        status = llama.llama_process(self.handle, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        llama.llama_batch_ext_free(batch)
        assert status in (0, NO_SLOT)
        digest = None
        if status == 0:
            logits = np.ctypeslib.as_array(llama.llama_get_logits(self.handle), (rows, self.n_vocab))
            assert np.isfinite(logits).all()
            digest = hashlib.sha256(logits).hexdigest()
        cached = [(llama.llama_memory_seq_pos_min(self.memory, s), self.length(s)) for s in range(SEQUENCES)]
        self.trace.append([status, digest, cached])
        return status

    def remove(self, sequence, start=-1, end=-1):
        assert self.llama.llama_memory_seq_rm(self.memory, sequence, start, end)

    def save(self, sequence, flags=0):
        size = self.llama.llama_state_seq_get_size_ext(self.handle, sequence, flags)
        state = (ctypes.c_uint8 * size)()
        assert self.llama.llama_state_seq_get_data_ext(self.handle, state, size, sequence, flags) == size
        self.trace.append([size, hashlib.sha256(state).hexdigest()])
        return state


def prefill(session):
    """Batches of several ubatches, which wrap the sliding-window cache."""
    for count in (1, 333, 2, 400):
        assert session.decode([1] * count) == 0


def decode_alone(session):
    """One token a batch, across the padding of the cache, then with a hole, a neighbour and a shorter sequence."""
    session.decode([0] * 250)
    changes = (
        lambda: None,
        lambda: session.remove(0, session.length(0) - 12),
        lambda: session.remove(0, 5, 9),
        lambda: session.decode([1] * 3),
        lambda: session.remove(1),
    )
    for change in changes:
        change()
        for _ in range(10):
            assert session.decode([0]) == 0


def decode_together(session):
    """Unequal lengths, all past the window, with sequences that pause, shrink and start again."""
    for sequence in range(SEQUENCES):
        session.decode([sequence] * (3 + 47 * sequence))
    for step in range(150):
        if step == 60:
            session.remove(0)
            session.remove(4, session.length(4) - 9)
        if step == 90:
            session.remove(3, session.length(3) - 30, session.length(3) - 20)
        assert session.decode([s for s in range(SEQUENCES) if s != 2 or not 30 < step < 50]) == 0


def serve(session):
    """Prompts and single tokens in one batch, in runs or interleaved."""
    for _ in range(50):
        active = session.random.sample(range(SEQUENCES), session.random.randint(1, SEQUENCES))
        batch = [sequence for sequence in active for _ in range(session.random.choice([1, 1, 1, 4, 45]))]
        if session.random.random() < 0.3:
            session.random.shuffle(batch)
        session.decode(batch)
        if session.random.random() < 0.2:
            session.remove(active[0])


def fork(session, unified):
    """Sequences that share a prefix, one of which then has its positions shifted."""
    session.decode([0] * 100, shared_with=[1] if unified else [])
    session.llama.llama_memory_seq_cp(session.memory, 0, 2, -1, -1)
    session.decode([3] * 120)
    for step in range(80):
        if step == 20:
            session.remove(3, 10, 30)
            session.llama.llama_memory_seq_add(session.memory, 3, 30, -1, -20)
        assert session.decode([0, 1, 2, 3]) == 0


def overflow(session):
    """A batch that finds no room after its first ubatches did, and the batches after it."""
    for _ in range(SEQUENCES * CELLS_A_SEQUENCE):
        if session.decode([2] * 250 + [3] * 200) == NO_SLOT:
            break
    assert session.trace[-1][0] == NO_SLOT
    session.remove(2, session.length(2) - 20)
    for _ in range(10):
        assert session.decode([2, 3]) == 0


def save(session):
    """The saved state of each sequence, whose cells are in runs or scattered, and of one that has none."""
    prefill(session)
    for _ in range(200):
        session.decode([0, 1, 2])
    for sequence in range(4):
        session.save(sequence)


def cases(llama):
    """Each case's name, workload and context settings."""
    for unified in (False, True):
        mode = "unified" if unified else "split"
        settings = {"kv_unified": unified}
        yield f"prefill-{mode}", prefill, settings
        yield f"alone-{mode}", decode_alone, settings
        yield f"decode-{mode}", decode_together, settings
        yield f"serve-{mode}", serve, settings
        yield f"fork-{mode}", lambda session, unified=unified: fork(session, unified), settings
        yield f"save-{mode}", save, settings
        yield f"overflow-{mode}", overflow, settings
        yield f"full-window-{mode}", decode_together, settings | {"swa_full": True}
        yield f"no-flash-{mode}", serve, settings | {"flash_attn_type": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED}


def main(build, model_path):
    llama = load_binding(build)
    common = {"n_seq_max": SEQUENCES, "n_ctx": SEQUENCES * CELLS_A_SEQUENCE, "n_batch": 512, "n_ubatch": 96}
    traces = {}
    with load_model(llama, model_path) as model:
        for name, workload, settings in cases(llama):
            with model.context(n_threads=1, n_threads_batch=1, **common, **settings) as context:
                session = Session(model, context.handle)
                workload(session)
                traces[name] = session.trace
    json.dump(traces, sys.stdout)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
