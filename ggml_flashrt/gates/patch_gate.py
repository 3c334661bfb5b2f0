"""The e2e gate of the host patches: on requests that reach each one, FlashRT's server answers as stock's does.

It needs no golden, since both servers run now, and with the exact windows alone.
"""

import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ggml_flashrt.gates.catalog import opt_in_switches
from ggml_flashrt.gates.patch_requests import ADDITIONS, AT_SHUTDOWN, PADDING, PAUSE, REQUESTS, SLOTS, across_pause
from ggml_flashrt.gates.protocols import LlamaServer, ServerFailure, exchange
from ggml_flashrt.gates.serving import gate_server
from ggml_flashrt.host.patches import host_patches
from ggml_flashrt.host.rig import ON_FIRST_PROMPT, Rig
from ggml_flashrt.host.server import gpu_flags
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.synth import synthesize

# Top-k's shortcut needs over 256 tokens for each candidate, and the staged copy of a state needs 1 MiB of it.
SMALL = {"width": 64, "heads": 2, "kv_heads": 2, "head_width": 128, "ffn_width": 64, "vocab": 20_200}
EXPERTS = {"experts": 8, "experts_used": 2, "expert_width": 64, "shared_width": 128}
WINDOWED = replace(PRESETS["flint-tiny"], sliding_window=PADDING + 1, **SMALL, **EXPERTS)  # type: ignore[arg-type]
PLAIN = replace(PRESETS["llama-tiny"], layers=2, **SMALL)  # type: ignore[arg-type]
STATES = {"state_heads": 2, "state_groups": 1, "draft_block": True}
HYBRID = replace(ALL_PRESETS["qwen35-27b-tiny"], **SMALL, **STATES)  # type: ignore[arg-type]
# A draft of n-grams is longer than MTP's, and so than the states that the host keeps for a rollback.
DRAFTS = (
    "-ctk q8_0 -ctv q8_0 --spec-type draft-mtp,ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6"
)
SERVERS = {
    "recurrent layers, with drafts": (HYBRID, f"-np 1 {DRAFTS}"),
    "sliding window, unified KV": (WINDOWED, "-kvu"),
    "sliding window, KV for each slot": (WINDOWED, "-no-kvu"),
    "full attention, KV for each slot": (PLAIN, "-no-kvu"),
}
# Only large batches take these experts to the GPU, so the graph's memory is planned anew after each prompt.
GPU_SERVERS = {"a layer's experts on the CPU": (WINDOWED, f"--n-cpu-moe {WINDOWED.dense_layers + 1} --no-repack")}
# Stock may abort on these, so they get only the additions.
OWN_SERVERS = {"recurrent layers, with drafts in several slots": (HYBRID, f"-kvu {DRAFTS}")}
# A pause drops the prompt cache, on which other requests count.
PAUSED_SERVERS = {"a pause after the first prompt": (HYBRID, f"-np 1 {DRAFTS}")}
FLAGS = (*gpu_flags(SLOTS * 4 * PADDING), "-np", str(SLOTS), "-b", "512", "-ub", "96", "-t", "1")


def patch_numbers() -> list[str]:
    return [patch.name.partition("-")[0] for patch in host_patches()]


def unreached(has_gpu: bool) -> list[str]:
    """The numbers of the patches whose code this gate does not run."""
    reached = {number for request in REQUESTS for number in request.patches + request.gpu_patches * has_gpu}
    return [number for number in patch_numbers() if number not in {*reached, *ADDITIONS, AT_SHUTDOWN, PAUSE}]


def check_patches(rig: Rig, seconds: float) -> Iterator[str]:
    servers = SERVERS | (GPU_SERVERS if rig.builds.devices else {}) | OWN_SERVERS | PAUSED_SERVERS
    with tempfile.TemporaryDirectory() as folder:
        for name, (preset, flags) in servers.items():
            model = Path(folder, f"{preset.family}.gguf")
            if not model.exists():
                synthesize(preset, model)
            line = ["-m", str(model), *FLAGS, *flags.split()]
            try:
                if name in PAUSED_SERVERS:
                    problems = _pause(rig, line, seconds, Path(folder, "first-prompt"))
                else:
                    problems = _compare(rig, line, seconds, name not in OWN_SERVERS)
            except ServerFailure as failure:
                problems = [str(failure)]
            yield from (f"{name}: {problem}" for problem in problems)


def _compare(rig: Rig, flags: list[str], seconds: float, with_stock: bool) -> list[str]:
    exact = dict.fromkeys([*opt_in_switches(rig.windows), "FRT_FP8"], "0") | {"GGML_FLASHRT_NO_BATCHED": "1"}
    stock: list[object] = []
    if with_stock:
        with gate_server(rig, rig.builds.stock, flags, exact) as server:
            stock = _answers(LlamaServer(server.url, seconds))
    with gate_server(rig, rig.builds.flashrt, flags, exact) as server:
        client = LlamaServer(server.url, seconds)
        problems = [
            f"the request {request.name!r} is answered otherwise than by stock; see patch {', '.join(request.patches)}"
            for request, theirs, ours in zip(REQUESTS, stock, _answers(client) if stock else [], strict=False)
            if ours != theirs
        ]
        for number in filter(ADDITIONS.__contains__, patch_numbers()):
            with exchange(client.url, seconds):
                problems += (f"{problem}; see patch {number}" for problem in ADDITIONS[number](client))
    return problems


def _pause(rig: Rig, flags: list[str], seconds: float, seen: Path) -> list[str]:
    hook = {ON_FIRST_PROMPT: f"cat >{shlex.quote(str(seen))}"}
    with gate_server(rig, rig.builds.flashrt, flags, hook) as server, exchange(server.url, seconds):
        return [f"{problem}; see patch {PAUSE}" for problem in across_pause(LlamaServer(server.url, seconds), seen)]


def _answers(client: LlamaServer) -> list[object]:
    answers = []
    for request in REQUESTS:
        try:
            with exchange(client.url, client.seconds):
                answers.append(request.send(client))
        except ServerFailure as failure:
            raise ServerFailure(f"at the request {request.name!r}, {failure}") from failure
    return answers
