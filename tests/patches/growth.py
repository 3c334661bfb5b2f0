"""Workloads that take a cache across its padding of 256 cells. A script, because a process can load only one build.

Usage: growth.py BUILD MODEL CACHE [remote], where CACHE is the type of K and V, or both with a comma between. With
`remote` the model is behind an RPC server, so the scheduler splits the graph and copies its inputs, as it does for a
GPU. Prints a JSON object from case to its `trace`, and to `built`, the graphs built for batches of a repeated shape.
"""

import ctypes
import hashlib
import json
import sys
from contextlib import ExitStack
from pathlib import Path

from workloads import SEQUENCES, Session

from ggml_flashrt.host.binding import load_binding, load_model
from ggml_flashrt.host.ggml import POINTER, Tensor
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from kit.rpc_server import ggml, remote_device

DRAFTED = 3


class Growing(Session):
    built = 0

    def reused(self):
        return self.llama.llama_perf_context(self.handle).n_reused

    def repeat(self, sequences, steps, then=lambda: None):
        """Batches of one shape. The first two may build a graph: the second finds recurrent states in other cells."""
        for step in range(steps):
            reused = self.reused()
            assert self.decode(sequences) == 0
            self.built += step >= 2 and self.reused() == reused
            then()

    def show_image(self, sequence, height, width):
        """Embeddings that share a position, and differ in M-RoPE's row and column."""
        llama, start = self.llama, self.length(sequence)
        n_embd = llama.llama_model_n_embd_inp(llama.llama_get_model(self.handle))
        batch = llama.llama_batch_ext_init(self.handle)
        for row, column in (divmod(patch, width) for patch in range(height * width)):
            values = (ctypes.c_float * n_embd)(*(self.random.gauss(0, 1) for _ in range(n_embd)))
            index = llama.llama_batch_ext_add_embd(batch, sequence, llama.llama_embd(values, 1, n_embd))
            llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(start, start + row, start + column, 0))
            llama.llama_batch_ext_set_output_logits(batch, index, True)
        assert self.process(batch, height * width) == 0


class Layouts:
    """An evaluation callback that hashes where each node lies in its buffer, and its shape if `shapes`."""

    def __init__(self, llama, build, shapes):
        library = ggml(build)
        library.ggml_get_data.restype = library.ggml_backend_buffer_get_base.restype = ctypes.c_size_t
        self.hash = hashlib.sha256()

        def visit(address, _ask, _data):
            node = Tensor.from_address(address)
            offset = library.ggml_get_data(node.pointer) - library.ggml_backend_buffer_get_base(POINTER(node.buffer))
            self.hash.update(repr((offset, shapes and (node.ne[:], node.nb[:]))).encode())
            return False

        self.callback = llama.ggml_backend_sched_eval_callback(visit)


def alone(session):
    """One token a batch."""
    session.decode([0] * 250)
    session.repeat([0], 12)
    session.save(0)


def together(session):
    """The cache grows before any sequence does, and shrinks when an idle one leaves."""
    for sequence, length in enumerate((235, 3, 1)):
        session.decode([sequence] * length)
    session.repeat([0, 1, 2], 25)
    session.decode([4] * 220)
    steps = iter(range(6))
    session.repeat([0, 1, 2], 6, then=lambda: next(steps) == 3 and session.remove(4))
    session.repeat([0], 3)
    for sequence in range(3):
        session.save(sequence)


def drafts(session):
    """Drafted tokens, some of which are rolled back, with a rewind to a checkpoint from below the padding."""

    def reject():
        for sequence in range(2):
            session.remove(sequence, session.length(sequence) - session.random.randint(0, DRAFTED))
        session.save(0)

    llama, partial = session.llama, session.llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
    session.decode([0] * 235)
    session.decode([1] * 5)
    checkpoint = session.save(0, partial)
    batch = [0] * (1 + DRAFTED) + [1] * (1 + DRAFTED)
    session.repeat(batch, 14, then=reject)
    assert session.length(0) > 256
    assert llama.llama_state_seq_set_data_ext(session.handle, checkpoint, len(checkpoint), 0, partial)
    session.remove(0, 235)
    session.repeat(batch, 4, then=reject)


def widths(session):
    """Steps of changing widths, as drafts of any length make them, and then more shapes than the host keeps."""

    def step(width, sequence=0):
        assert session.decode([sequence] * width) == 0
        session.remove(sequence, session.length(sequence) - (width <= 1 + DRAFTED) * session.random.randrange(width))

    session.decode([0] * 120)
    for _ in range(6):
        for width in (1, 4, 2, 4, 3):
            step(width)
    reused = session.reused()
    for width in (1, 4, 2, 4, 3) * 2:
        step(width)
    session.built = 10 - (session.reused() - reused)
    while session.length(0) < 280:
        step(session.random.randint(1, 1 + DRAFTED))
    for _ in range(30):
        step(session.random.randint(1, 6), session.random.randrange(2))
    session.save(0)


def mixed(session):
    """Prompts of several sequences in one batch, and then single tokens among the holes that one leaves."""
    session.decode([0] * 210 + [1] * 20 + [2] * 20)
    session.decode([2, 0, 1] * 18 + [0] * 20)
    session.remove(1)
    session.repeat([0], 12)


def images(session):
    """Text around images of a few tokens, of one, and of two ubatches."""
    session.decode([1] * 130)
    for size in ((2, 3), (1, 1), (11, 10)):
        session.show_image(1, *size)
        session.decode([1] * 2)
    session.repeat([1], 8)


def cases(llama, model):
    """Each case's name, workload, and whether its layouts are traced, which changes how a GPU is driven."""
    yield "alone", alone, False
    yield "together", together, False
    yield "layouts", together, True
    yield "drafts", drafts, False
    yield "widths", widths, False
    yield "layouts-of-widths", widths, True
    yield "mixed", mixed, False
    if llama.llama_model_rope_type(model.handle) == llama.LLAMA_ROPE_TYPE_IMROPE:
        yield "images", images, False


def main(build, model_path, cache, remote):
    llama = load_binding(build)
    common = {"n_seq_max": SEQUENCES, "n_ctx": SEQUENCES * 512, "n_batch": 256, "n_ubatch": 96} | cache.settings
    results = {}
    with ExitStack() as stack:
        devices = (POINTER * 2)(stack.enter_context(remote_device(build)) if remote else None)
        loading = {"devices": ctypes.addressof(devices)} if remote else {}
        model = stack.enter_context(load_model(llama, model_path, **loading))
        for name, workload, traces_layouts in cases(llama, model):
            for unified in (False, True):
                settings = common | {"kv_unified": unified, "n_rs_seq": DRAFTED * (workload in (drafts, widths))}
                # The patched build views all of a unified F16 cache.
                layouts = Layouts(llama, build, shapes=not unified or cache != F16_CACHE)
                if traces_layouts:
                    settings["cb_eval"] = layouts.callback
                with model.context(n_threads=1, n_threads_batch=1, **settings) as context:
                    session = Growing(model, context.handle)
                    workload(session)
                if traces_layouts:
                    assert layouts.hash.digest() != hashlib.sha256().digest()
                    session.trace.append(layouts.hash.hexdigest())
                results[f"{name}-{'unified' if unified else 'split'}"] = {
                    "trace": session.trace,
                    "built": session.built,
                }
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    _build, _model, _cache, *_remote = sys.argv[1:]
    _k, _, _v = _cache.partition(",")
    main(Path(_build), Path(_model), KvCache(_k, _v or _k), bool(_remote))
