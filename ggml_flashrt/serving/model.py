"""The model that the server will load, as far as that can be known before it runs."""

import os
import re
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.serving.memory import file_state, remembered
from ggml_flashrt.serving.settings import Settings, is_download

NUMBER_BYTES = 12  # of an encoded value, with its type
# The hub's cache is under the first of these that is set.
HUB_CACHES = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}
NOT_A_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-|-(?!00001)\d{5}-of-\d{5}\.gguf$")


def local_path(settings: Settings) -> Path | None:
    """None for a download, and for a router, which is what a server with no model is."""
    return Path(settings["--model"]) if settings.get("--model") and not is_download(settings) else None


def downloaded_model(settings: Settings) -> Model | None:
    """The outline of what an earlier start with -hf fetched, if that is whole and only one file can be meant."""
    try:
        path = _downloaded_path(settings)
        return outline(path) if path else None
    except (UserError, OSError, ValueError):
        return None


def _downloaded_path(settings: Settings) -> Path | None:
    cache = next((Path(os.environ[name], rest) for name, rest in HUB_CACHES.items() if os.environ.get(name)), None)
    repository, _, tag = settings.get("--hf-repo", "").partition(":")
    if not cache or not repository:
        return None
    folder = cache / f"models--{repository.replace('/', '--')}"
    snapshot = folder / "snapshots" / (folder / "refs/main").read_text().strip()
    names = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf") if not NOT_A_MODEL.search(file.name)]
    if chosen := settings.get("--hf-file"):
        names = [name for name in names if name == chosen]
    elif tag:
        names = [name for name in names if re.search(rf"(^|[-./]){re.escape(tag)}[.-]", name, re.IGNORECASE)]
    return snapshot / names[0] if len(names) == 1 else None


def outline(path: Path) -> Model:
    """`check_model`, without the tensors and the long values. A large vocabulary is too slow to read at each start."""

    def read() -> tuple[str, dict[str, str]]:
        model = check_model(path)
        numbers = {key: value.hex() for key, value in model.metadata.items() if len(value) <= NUMBER_BYTES}
        return model.architecture, numbers

    if not os.access(path, os.R_OK):
        return check_model(path)  # for its message
    stem, shard, _ = path.name.rpartition("-00001-of-")
    files = sorted(file for file in path.parent.glob("*-of-*.gguf") if file.name.startswith(stem)) if shard else []
    files = [path, *(file for file in files if file != path and file.exists())]
    architecture, numbers = remembered("header", [file_state(file) for file in files], read)
    return Model(architecture, (), {key: bytes.fromhex(value) for key, value in numbers.items()}, tuple(files))
