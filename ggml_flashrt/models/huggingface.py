"""Turn a Hugging Face model into GGUF with the host's converter."""

import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.models.writer import byte_progress, require_room

_EXTRA_MODULES = ("huggingface_hub", "sentencepiece", "torch", "transformers")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["*.json", "*.jinja", "*.model", "*.safetensors", "*.tiktoken", "*.txt", "README.md"]  # no code or pickles
_TOWER = re.compile(r"(vision|visual|audio|sound|whisper)_(config|encoder)")
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
_COMPLAINT = re.compile(r"^(?:[\w.]*(?:Error|Exception)\b|ERROR:).*", re.MULTILINE)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    nvfp4: bool  # it is quantized already
    has_tower: bool  # for images or sound


def is_hub_name(source: Path) -> bool:
    """Whether `source` reads as OWNER/MODEL, and not as a file that is missing."""
    named_as_file = source.suffix.lower() in (".gguf", ".safetensors")
    return not source.exists() and not named_as_file and _HUB_NAME.fullmatch(source.as_posix()) is not None


def model_folder(source: Path) -> Path:
    """The folder of a model, downloaded first if `source` is a name."""
    return open_checkpoint(source).folder


def open_checkpoint(source: Path) -> Checkpoint:
    """A 16-bit or NVFP4 model, downloaded first if `source` is a name."""
    folder = source if source.is_dir() else _download(source.as_posix())
    if not (folder / "config.json").exists():
        raise UserError(f"{source} has no config.json; give a Hugging Face model or a GGUF file.")
    config = _read_json(folder / "config.json", source)
    quantization = [config.get("quantization_config")]
    if (folder / "hf_quant_config.json").exists():
        quantization.append([_read_json(folder / "hf_quant_config.json", source)])
    nvfp4 = "nvfp4" in json.dumps(quantization).lower()
    if any(quantization) and not nvfp4:
        raise UserError(f"{source} is already quantized, and not to NVFP4; give its 16-bit original.")
    if not _weight_bytes(folder):
        if source.is_dir():
            raise UserError(f"{source} has no weights in safetensors or PyTorch files; download the whole model.")
        raise UserError(
            f"{source} has no safetensors files at its top, and no other weights are fetched; "
            f"if you trust it, run `hf download {source} --local-dir DIR` and give the model's folder."
        )
    _require_whole_shards(folder)
    return Checkpoint(folder, nvfp4, any(value and _TOWER.fullmatch(key) for key, value in config.items()))


def _read_json(path: Path, source: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"cannot read {path.name} of {source} ({error}); download the model again.") from error


def _require_whole_shards(folder: Path) -> None:
    """The converter checks the shards against their index, but takes whatever is there if that is missing."""
    if any(folder.glob("*.safetensors.index.json")):
        return
    headers: dict[bytes, Path] = {}
    shards = [match for file in sorted(folder.iterdir()) if file.is_file() and (match := _SHARD.fullmatch(file.name))]
    for match in shards:
        if int(match[1]) != len(shards):
            raise UserError(f"{folder} has {len(shards)} of {int(match[1])} shards; download the whole model.")
        shard = folder / match[0]
        with shard.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
        if header and headers.setdefault(header, shard) != shard:
            raise UserError(f"{shard} holds the same tensors as {headers[header].name}; download it again.")


def convert(folder: Path, origin: Path, scratch: Path, projector: bool = False) -> Path:
    """Write the model in `folder`, or its projector, as a GGUF file in `scratch`. Messages name it as `origin`."""
    _require_extra()
    converter = sdist_dir() / "vendor/llama.cpp/convert_hf_to_gguf.py"
    out, log = scratch / ("mmproj.gguf" if projector else "converted.gguf"), scratch / "converter.log"
    size = 0 if projector else _weight_bytes(folder)
    require_room(scratch, size)
    notice(f"Converting {'the projector of ' * projector}{origin} to GGUF")
    # A relative name, because the converter reads braces in its output path as a template.
    options = ["--outtype=auto", f"--outfile={out.name}", f"--model-name={origin.resolve().name}"]
    options += ["--mmproj"] * projector
    with log.open("wb") as output, byte_progress("Converting", size) as bar:
        command: list[str | Path] = [sys.executable, converter, folder.resolve(), *options]
        process = subprocess.Popen(command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            while process.poll() is None:
                time.sleep(0.2)
                bar.update((out.stat().st_size if out.exists() else 0) - bar.n)
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        text = log.read_text(errors="replace")
        lines = _COMPLAINT.findall(text) or text.strip().splitlines()
        cause = lines[-1] if lines and process.returncode > 0 else f"exit status {process.returncode}"
        raise UserError(
            f"llama.cpp's converter failed on {origin} ({cause.strip()}); "
            "check that the model is complete and that llama.cpp supports it."
        )
    return out


def _weight_bytes(folder: Path) -> int:
    files = list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
    return sum(file.stat().st_size for file in files if file.exists())


def _require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        fix = (
            "run `pip install 'ggml-flashrt[hf]'`"
            if layout.INSTALLED
            else "use `EXTRAS=hf ./run`, or run `pip install -e '.[hf]'` in the checkout"
        )
        raise UserError(f"Hugging Face input needs {', '.join(missing)}; {fix}.")


def _download(name: str) -> Path:
    _require_extra()
    from huggingface_hub import snapshot_download

    notice(f"Fetching {name} from Hugging Face")
    try:
        folder = Path(snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns="*/*"))
        if (folder / "modules.json").exists():  # an embedding model, whose pooling is described in a subfolder
            snapshot_download(name, revision=folder.name, allow_patterns="*/config.json")
        return folder
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{name} is not a local path, and fetching it from Hugging Face failed ({cause}); "
            "check the name and the network, or run `hf auth login` for a gated model."
        ) from error
