"""Servers that draft, and requests that make them accept some drafts and reject others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import gpu_flags, request_json, running_server
from ggml_flashrt.models.published import ALL_PRESETS

# The vocabulary is large enough for sparse logits.
SMALL_HYBRID = replace(
    ALL_PRESETS["qwen35-35b-tiny"], width=64, heads=2, kv_heads=1, head_width=64, vocab=20_200, experts=8,
    experts_used=2, expert_width=64, shared_width=64, state_heads=2, state_groups=1, draft_block=True,
)  # fmt: skip
PROMPT_TOKENS = 230  # the answers cross the cache's padding
FEW_TOKENS = (300, 301, 302)
EVENLY = {"samplers": ["top_k", "temperature"], "top_k": len(FEW_TOKENS), "temperature": 100}
REQUEST = {"n_predict": 48, "n_probs": 3, "seed": 1, "cache_prompt": False, "ignore_eos": True, "return_tokens": True}


def drafters(model: Path) -> dict[str, list[str]]:
    """The server's flags for each. The model drafts for itself with a coarser cache, and so is often right."""
    itself = ["-md", str(model), "-ngld", "99", "-ctkd", "q4_0", "-ctvd", "q4_0"]
    return {
        "mtp": ["--spec-type", "draft-mtp", "--spec-draft-n-max", "3"],
        "model": ["--spec-type", "draft-simple", "--spec-draft-n-max", "4", *itself],
        "n-grams": [
            "--spec-type",
            "ngram-simple",
            "--spec-ngram-simple-size-n",
            "2",
            "--spec-ngram-simple-size-m",
            "5",
        ],
    }


@dataclass(frozen=True)
class Served:
    answers: list[tuple[list[int], list[dict]]]  # each request's tokens, and their probabilities
    drafted: int
    accepted: int
    log: str


def serve(
    host: Builds, build: Path, model: Path, flags: Sequence[str], switches: Mapping[str, str], **fields: float
) -> Served:
    """Three requests to one slot. Two are greedy; the last draws among a few tokens, so that its n-grams recur."""
    random = Random(0)
    few = {"prompt": random.choices(FEW_TOKENS, k=PROMPT_TOKENS), "logit_bias": [[token, 1000] for token in FEW_TOKENS]}
    bodies = [{"prompt": random.choices(range(300, 500), k=PROMPT_TOKENS)}, few, few | EVENLY]
    words = ["-m", model, *gpu_flags(512), "-np", "1", "-ub", "128", "-t", "1", "-fit", "off", *flags]
    with running_server(build, words, Rig(host).environment(build, switches)) as server:
        url = f"{server.url}/completion"
        replies = [request_json(url, REQUEST | {"temperature": 0} | body | fields) for body in bodies]
    server.require_clean_exit()
    return Served(
        [(reply["tokens"], reply.get("completion_probabilities", [])) for reply in replies],
        *(sum(reply["timings"].get(name, 0) for reply in replies) for name in ("draft_n", "draft_n_accepted")),
        server.log,
    )
