"""The runs of the host's programs in which the overlay checks itself, and what each must print."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_flashrt.checks.identity.check import MOST_MATCHED_TOKENS
from ggml_flashrt.checks.identity.promise import match_apart
from ggml_flashrt.host.graph import H100, Match, Matching
from ggml_flashrt.host.kv_cache import F16_CACHE
from ggml_flashrt.host.matching import target_gpu
from ggml_flashrt.host.rig import AS_IF_TIMED, Rig
from ggml_flashrt.models.inspect import Model

COMMON_ARGUMENTS = "-ngl 99 -fa on -ctk f16 -ctv f16"
REFERENCE = "FRT_B_HREF"
REFERENCE_ON = {REFERENCE: "1", "GGML_CUDA_DISABLE_GRAPHS": "1", **AS_IF_TIMED}
ATTENTION_WINDOW = "b_attn"
PREFILL_ATTENTION = "p_attn"
ATTENTION_PROMPT = 520  # three splits of the cache, and more than a sliding window of 512
ATTENTION_STEPS = 8
FEW_SEQUENCES = 8
WIDEST_COMPARED_HEAD = 128
CELLS_A_SEQUENCE = 768


@dataclass(frozen=True)
class Run:
    name: str
    program: str
    arguments: tuple[str, ...]
    switches: Mapping[str, str]
    windows: tuple[str, ...]  # each must print `frt-href` lines
    sequences: tuple[int, ...] = ()  # attention must be compared with stock's vector kernel at each


def due_windows(
    rig: Rig, model: Model, ubatches: Sequence[int], context: int, attention: bool
) -> tuple[list[list[str]], list[Match]]:
    """The reordered windows that the matchers give each ubatch size, and the batched attention that they take."""
    sizes = [
        (min(tokens, MOST_MATCHED_TOKENS), 1) for size in ubatches for tokens in (size, _head_tokens(size, context))
    ]
    batches = sorted({*sizes, (FEW_SEQUENCES, FEW_SEQUENCES)})
    found = dict(
        zip(batches, match_apart(rig, model.files[0], target_gpu() or H100, batches, {}, F16_CACHE), strict=True)
    )
    reordered = {window.name for window in rig.windows if window.level == "reordered"}
    if not attention:
        reordered -= {ATTENTION_WINDOW, PREFILL_ATTENTION}
    windows = [
        [name for name in dict.fromkeys(_split(found[body])[0] + _split(found[head])[1]) if name in reordered]
        for body, head in zip(sizes[::2], sizes[1::2], strict=True)
    ]
    matches = found[FEW_SEQUENCES, FEW_SEQUENCES].matches
    return windows, [match for match in matches if attention and match.window == ATTENTION_WINDOW]


def has_stock_yardstick(attention: Match) -> bool:
    """Whether the overlay also compares this attention, over an F16 cache, with stock's vector kernel."""
    return attention.plan["head_size"] <= WIDEST_COMPARED_HEAD and not attention.plan["cap"]


def _head_tokens(ubatch: int, context: int) -> int:
    """Only the second half of the context asks for logits, so the LM head may see smaller batches."""
    return max(min(start + ubatch, context) - max(start, context // 2) for start in range(0, context, ubatch))


def _split(matching: Matching) -> tuple[list[str], list[str]]:
    """The windows before the LM head, and the head's."""
    head = max(index for index, node in enumerate(matching.nodes) if node.weight_bytes)
    return (
        [match.window for match in matching.matches if head not in match.span],
        [match.window for match in matching.matches if head in match.span],
    )


def perplexity_run(model: Model, text: Path, ubatch: int, context: int, windows: Sequence[str]) -> Run:
    sizes = f"{COMMON_ARGUMENTS} -c {context} --chunks 1 -b {context} -ub {ubatch} --no-warmup"
    arguments = ("-m", str(model.files[0]), "-f", str(text), *sizes.split())
    return Run(f"-ub {ubatch}", "llama-perplexity", arguments, REFERENCE_ON, tuple(windows))


def attention_run(model: Model, sequences: Sequence[int], unified: bool, against_stock: bool = True) -> Run:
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
    compared = tuple(counts) if against_stock else ()
    return Run(name, "llama-batched-bench", arguments, switches, (ATTENTION_WINDOW,), compared)
