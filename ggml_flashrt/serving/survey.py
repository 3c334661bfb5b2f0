"""Asking the matchers, in a process of its own, what windows take of a model under a server's settings."""

import csv
import ctypes
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from ggml_flashrt.errors import UserError
from ggml_flashrt.host import binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import Gpu, Matching, load_for_recording, recorded_graph
from ggml_flashrt.host.matching import weight_share
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.tools import cause
from ggml_flashrt.models.tensors import TYPE_IDS
from ggml_flashrt.serving.settings import FALSE, Settings

# Tokens, and the sequences that they belong to: one client, several, and a prompt.
BATCHES = ((1, 1), (4, 4), (160, 1))
DRAFTED_BATCHES = ((1, 1), (4, 1), (160, 1))
CACHE_TYPES = {"--cache-type-k": "type_k", "--cache-type-v": "type_v"}
LORAS = ("--lora", "--lora-scaled")
VECTORS = ("--control-vector", "--control-vector-scaled")
DRAFTS = ("--spec-type", "--spec-default", "--spec-draft-model")


class Survey(TypedDict):
    share: float | str  # of one token's weight bytes, or why it is not known
    lost: list[list[str]]  # for each group of settings, the windows that match less often with it than without


def graph_settings(settings: Settings) -> list[Settings]:
    """The settings that change the graph, in groups that each make sense alone."""
    loras = () if "--lora-init-without-apply" in settings else LORAS
    attention = ("--flash-attn",) if settings.get("--flash-attn") in FALSE else ()
    groups = (
        {name: settings[name] for name in names if settings.get(name, "") not in ("", "f16", "none")}
        for names in (CACHE_TYPES, attention, loras, VECTORS, DRAFTS)
    )
    return [group for group in groups if group]


def lora_paths(settings: Settings) -> list[Path]:
    plain, scaled = (next(csv.reader([settings.get(name, "")])) for name in LORAS)
    return [Path(item) for item in (*plain, *(item.rpartition(":")[0] for item in scaled))]


def survey(builds: Builds, path: Path, gpu: Gpu, groups: Sequence[Settings]) -> Survey:
    llama, probe = binding.load_binding(builds.flashrt), Probe(builds.probe)

    def match(settings: Settings, batch: tuple[int, int]) -> Matching:
        with recorded_graph(probe, model, *batch, _adapt(model, settings), **_fields(model, settings)) as graph:
            graph.spread()
            return graph.match(gpu)

    def count(settings: Settings) -> Counter[str]:
        batches = DRAFTED_BATCHES if settings.keys() & DRAFTS else BATCHES
        return sum((Counter(match(settings, batch).counts()) for batch in batches), Counter())

    with binding.captured_log(llama) as log:
        try:
            with load_for_recording(llama, path) as model:
                share = weight_share(match({name: value for group in groups for name, value in group.items()}, (1, 1)))
                plain = count({}) if groups else Counter()
                return Survey(share=share, lost=[list(plain - count(group)) for group in groups])
        except UserError:
            return Survey(share=f"llama.cpp made no graph of it on the CPU: {cause(''.join(log))}", lost=[])


def _fields(model: binding.Model, settings: Settings) -> dict[str, Any]:
    """Those of `llama_context_params`. A type that does not exist is the server's to refuse."""
    fields = {}
    for name, field in CACHE_TYPES.items():
        with suppress(KeyError):
            fields[field] = TYPE_IDS[settings[name].upper()]
    if "--flash-attn" in settings:
        fields["flash_attn_type"] = model.llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return fields


def _adapt(model: binding.Model, settings: Settings) -> Callable[[binding.Context], None]:
    """The values of an adapter do not change the graph, so every scale is 1, and a control vector is zeros."""
    llama = model.llama

    def set_adapters(context: binding.Context) -> None:
        loras = [llama.llama_adapter_lora_init(model.handle, os.fsencode(path)) for path in lora_paths(settings)]
        if not all(loras):
            raise UserError("a LoRA adapter does not load")
        handles, scales = (llama.llama_adapter_lora_p_ctypes * len(loras))(*loras), [1.0] * len(loras)
        llama.llama_set_adapters_lora(context.handle, handles, len(loras), (ctypes.c_float * len(loras))(*scales))
        if settings.keys() & VECTORS:
            layers, width = llama.llama_model_n_layer(model.handle), llama.llama_model_n_embd(model.handle)
            zeros = (ctypes.c_float * (layers * width))()
            llama.llama_set_adapter_cvec(context.handle, zeros, len(zeros), width, 1, layers)

    return set_adapters
