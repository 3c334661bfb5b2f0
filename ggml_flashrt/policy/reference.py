"""The reference: transformers' Pi0.5 in PyTorch, with the weights of one of our GGUFs. Run it in its own process."""

import hashlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.cache import cache_dir, locked, staged_folder
from ggml_flashrt.console import notice
from ggml_flashrt.host.tools import run_quietly
from ggml_flashrt.policy.file import THREADS, PolicyFile, open_policy_file, read_weight
from ggml_flashrt.policy.inputs import Inputs
from ggml_flashrt.policy.sizes import Sizes, Tower, weight_shapes
from ggml_flashrt.policy.timing import Schedule

# transformers and what it imports, but for what the `hf` extra brings. That extra's transformers is too old for Pi0.5.
PACKAGES = (
    "transformers==5.27.1", "huggingface-hub==2.8.0", "tokenizers==0.23.2",
    "anyio==4.16.0", "h11==0.16.0", "httpcore2==2.18.2", "httpx2==2.18.2", "truststore==0.10.5",
)  # fmt: skip
# From the start of our names to the start of its names.
_STARTS = {
    "vision.": "model.vlm.vision_tower.",
    "projector.": "model.vlm.multi_modal_projector.",
    "prefix.": "model.vlm.language_model.",
    "expert.": "model.dit.",
    "action_out_proj.": "action_out_proj.",
    "": "embed_action_time.",
}


@dataclass(frozen=True)
class ReferenceRun:
    actions: np.ndarray  # normalised, in F32
    milliseconds: list[float]
    label: str  # of the timed form


def reference_path() -> list[str]:
    """What to put first on `sys.path`: nothing if the installed transformers has Pi0.5."""
    spec = find_spec("transformers")
    if spec and spec.origin and (Path(spec.origin).parent / "models" / "pi05").is_dir():
        return []
    return [str(install_apart("transformers", PACKAGES))]


def install_apart(name: str, packages: Sequence[str], *flags: str) -> Path:
    """A folder of the cache with just `packages`, whose versions may clash with this environment's."""
    key = hashlib.sha256(repr((packages, sys.implementation.cache_tag)).encode()).hexdigest()[:8]
    folder = cache_dir() / "references" / f"{name}-{key}"
    with locked(folder):
        if not folder.is_dir():
            notice(f"Fetching {packages[0]} into {folder}")
            with staged_folder(folder) as staging:
                pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", *flags]
                run_quietly([*pip, "--target", staging, *packages], f"pip could not fetch {name}", "check its index")
    return folder


def run_reference(
    search_first: list[str], path: Path, inputs: Sequence[Inputs], on_gpu: bool, schedule: Schedule
) -> ReferenceRun:
    """Its actions in F32, and then its latency: in BF16 on a GPU, as it is deployed there."""
    sys.path[:0] = search_first
    import torch

    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    file = open_policy_file(path)
    model = _load(torch, file, len(inputs[0].noise), device)

    def infer(given: Inputs) -> np.ndarray:
        images = [model.config.vlm_config.image_token_id] * len(given.pixels) * file.sizes.tokens_per_view
        tokens = torch.tensor([images + given.tokens.tolist()], device=device)
        pixels, noise = (torch.tensor(it[None]).to(device, model.dtype) for it in (given.pixels, given.noise))
        views = torch.ones(pixels.shape[:2], dtype=torch.bool, device=device)
        return model.sample_actions(tokens, pixels, noise, torch.ones_like(tokens), views)[0].float().cpu().numpy()

    actions = np.stack([infer(given) for given in inputs])
    if device == "cuda":
        for parameter in model.parameters():  # the buffers hold frequencies, which stay in F32
            parameter.data = parameter.data.bfloat16()
    label = f"PyTorch {torch.__version__}, eager, {'BF16' if device == 'cuda' else 'F32 on the CPU'}"
    return ReferenceRun(actions, schedule.time(infer, inputs), label)


def _load(torch: Any, file: PolicyFile, chunk: int, device: str) -> Any:
    import transformers

    library: Any = transformers
    with torch.device(device):
        model = library.PI05ForConditionalGeneration(library.PI05Config(**_settings(file.sizes, chunk))).eval()
    parameters = dict(model.named_parameters())

    def fill(name: str) -> None:
        start = next(start for start in _STARTS if name.startswith(start))
        parameter = parameters.pop(_STARTS[start] + name.removeprefix(start))
        parameter.data.copy_(torch.from_numpy(read_weight(file, name).reshape(shapes[name])))

    shapes = weight_shapes(file.sizes)
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(fill, shapes))
    if parameters:
        raise RuntimeError(f"the reference has weights that the GGUF lacks, such as {next(iter(parameters))}")
    return model


def _settings(sizes: Sizes, chunk: int) -> dict[str, Any]:
    def tower(kind: str, size: Tower) -> dict[str, Any]:
        depth = {"model_type": kind, "num_hidden_layers": size.layers, "num_attention_heads": size.heads}
        return depth | {"hidden_size": size.width, "intermediate_size": size.ffn}

    gemma = {"num_key_value_heads": 1, "head_dim": sizes.head_size, "vocab_size": sizes.vocabulary}
    vision = {"patch_size": sizes.patch, "image_size": sizes.side, "vision_use_head": False}
    return {
        "vlm_config": {
            "model_type": "paligemma",
            "text_config": tower("gemma", sizes.prefix) | gemma,
            "vision_config": tower("siglip_vision_model", sizes.vision) | vision,
            "projection_dim": sizes.prefix.width,
            "image_token_id": sizes.vocabulary,
        },
        "dit_config": tower("gemma", sizes.expert) | gemma,
        "chunk_size": chunk,
        "max_action_dim": sizes.action_width,
        "num_inference_steps": sizes.steps,
        "min_period": sizes.min_period,
        "max_period": sizes.max_period,
    }
