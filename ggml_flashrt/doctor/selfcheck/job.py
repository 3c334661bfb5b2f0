"""What the self-check runs. Its models, tokens and batches are those of the GPU tests, so a failure is the window's."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.models.published import ALL_PRESETS

MARK = "frt-selfcheck "  # starts each subject's part of a worker's log
HANG_SECONDS = 30  # for one subject
POSITIONS = 32  # the host runs the first step directly, captures the second as a CUDA graph, and replays the rest
# Each trial has a context of its own, and each batch is its sequences and their tokens each: 135 tokens and 9, 127,
# and two drafts of 4.
TRIALS = (((9, 15), (9, 1)), ((1, 127),), ((2, 4),))
PREFILL_TOKENS = 160
SAMPLE = "the served model"  # in place of a preset's name
SAMPLE_DEPTH = 4096  # from here on, stock and the overlay take other kernels for attention
# The reference's limits are for random weights. Trained ones give rows whose largest values dwarf the others.
SAMPLE_WORST = 1e-2
# x_moeffn takes only experts that are many and large enough.
MODELS = ALL_PRESETS | {"many-experts": replace(ALL_PRESETS["flint-tiny"], layers=3, experts=256, expert_width=512)}


@dataclass(frozen=True)
class Subject:
    preset: str
    unified: bool = False
    switches: tuple[str, ...] = ()
    prefill: bool = False  # at the exact level, one large batch in place of single tokens
    cache: KvCache = F16_CACHE
    depth: int = 0  # at the exact level, tokens that are prefilled first
    allowed_worst: float = 0  # no value is bad that is off by less than this share of the largest in its row


SUBJECTS = (
    Subject("flint-tiny"),
    Subject("flint-tiny", unified=True),
    # The small windows run only on what a wide one leaves.
    Subject("flint-tiny", switches=tuple(f"GGML_FLASHRT_NO_{form}MOEFFN" for form in ("", "B_", "P_"))),
    Subject("qwen3moe-tiny"),
    Subject("llama-tiny"),
    Subject("granitemoe-tiny"),
    # Each format has code of its own, and stock's bits for it may differ from GPU to GPU.
    Subject("gpt-oss-20b-tiny"),
    Subject("qwen3-30b-q4km-tiny"),
    Subject("qwen35-27b-fp8-tiny"),
    Subject("qwen35-27b-tiny"),
    Subject("gemma4-26b-tiny"),
    Subject("nemotron-30b-tiny"),
    # So has each type of cache.
    Subject("qwen35-27b-tiny", cache=KvCache("q8_0", "q8_0")),
    Subject("gemma4-26b-tiny", cache=KvCache("q4_0", "q4_0")),
    Subject("llama-tiny", cache=KvCache("bf16", "bf16")),
    Subject("many-experts", prefill=True),
)


def sample_subjects(cache: KvCache) -> tuple[Subject, ...]:
    short = Subject(SAMPLE, cache=cache, allowed_worst=SAMPLE_WORST)
    return short, replace(short, unified=True, depth=SAMPLE_DEPTH)


def model_path(folder: Path, preset: str) -> Path:
    return folder / f"{preset}.gguf"
