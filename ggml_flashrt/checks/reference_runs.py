"""The runs of the host's programs in which the overlay checks itself, and what each must print."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_flashrt.checks.identity.expected import expected_windows
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model

COMMON_ARGUMENTS = "-ngl 99 -fa on -ctk f16 -ctv f16"
REFERENCE_ON = {"FRT_B_HREF": "1", "GGML_CUDA_DISABLE_GRAPHS": "1"}
ATTENTION_WINDOW = "b_attn"
PREFILL_ATTENTION = "p_attn"
ATTENTION_PROMPT = 520  # three splits of the cache, and more than a sliding window of 512
ATTENTION_STEPS = 8
CELLS_A_SEQUENCE = 768


@dataclass(frozen=True)
class Run:
    name: str
    program: str
    arguments: tuple[str, ...]
    switches: Mapping[str, str]
    windows: tuple[str, ...]  # each must print `frt-href` lines
    sequences: tuple[int, ...] = ()  # attention must be compared with stock's vector kernel at each


def perplexity_run(rig: Rig, model: Model, text: Path, ubatch: int, context: int, attention: bool) -> Run:
    # Only the second half of the context asks for logits, so the LM head may see smaller batches.
    head_tokens = max(min(start + ubatch, context) - max(start, context // 2) for start in range(0, context, ubatch))
    off = rig.switched_off()
    reordered = {}  # from a one-token window's name to that of its form for this batch
    for row in json.loads(Probe(rig.builds.probe).library.frt_window_table()):
        name = row["name"].partition("_")[2]
        fits = row["least_tokens"] <= (head_tokens if name == "lmhead" else ubatch) <= row["most_tokens"]
        if row["level"] == "reordered" and fits and row["name"] not in off:
            reordered[name] = row["name"]
    without_form = [window.name for window in rig.windows if window.name not in reordered]
    windows = tuple(reordered[name] for name in expected_windows(model, without_form))
    if attention and reordered.get("attn") == PREFILL_ATTENTION:
        windows += (PREFILL_ATTENTION,)
    sizes = f"{COMMON_ARGUMENTS} -c {context} --chunks 1 -b {context} -ub {ubatch} --no-warmup"
    arguments = ("-m", str(model.files[0]), "-f", str(text), *sizes.split())
    return Run(f"-ub {ubatch}", "llama-perplexity", arguments, REFERENCE_ON, windows)


def attention_run(model: Model, sequences: Sequence[int], unified: bool) -> Run:
    counts = sorted(set(sequences), reverse=True)  # the doubles see only the first calls, so the largest goes first
    layers = len({tensor.name.split(".")[1] for tensor in model.tensors if tensor.name.startswith("blk.")})
    switches = REFERENCE_ON | {
        "FRT_ATTNDEC_CHECK": str(layers + 1),  # about one call a step, each in the next layer
        "FRT_ATTNDEC_CHECK_REF": "vec",
        "FRT_B_ATTN_MAX_SEQ": str(counts[0]),
    }
    sizes = (
        f"{COMMON_ARGUMENTS} -c {counts[0] * CELLS_A_SEQUENCE} -b 2048 -ub 512 -npp {ATTENTION_PROMPT} "
        f"-ntg {ATTENTION_STEPS} -npl {','.join(map(str, counts))} {'-kvu' if unified else '-no-kvu'}"
    )
    arguments = ("-m", str(model.files[0]), *sizes.split())
    name = f"attention, {'unified' if unified else 'per-sequence'} KV"
    return Run(name, "llama-batched-bench", arguments, switches, (ATTENTION_WINDOW,), tuple(counts))
