"""Turn a Hugging Face model into a 16-bit GGUF with the host's converter."""

import json
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.models.writer import byte_progress, require_room

_EXTRA_MODULES = ("huggingface_hub", "sentencepiece", "torch", "transformers")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["*.json", "*.jinja", "*.model", "*.safetensors", "*.txt", "README.md"]  # no code and no pickles


def is_hub_name(source: Path) -> bool:
    """Whether `source` reads as OWNER/MODEL, and not as a file that is missing."""
    named_as_file = source.suffix.lower() in (".gguf", ".safetensors")
    return not source.exists() and not named_as_file and _HUB_NAME.fullmatch(source.as_posix()) is not None


def model_folder(source: Path) -> Path:
    """The folder of an unquantized model, downloaded first if `source` is a name."""
    folder = source if source.is_dir() else _download(source.as_posix())
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError:
        raise UserError(f"{source} has no config.json; give a Hugging Face model or a GGUF file.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read config.json of {source} ({error}); download the model again.") from error
    if (isinstance(config, dict) and config.get("quantization_config")) or (folder / "hf_quant_config.json").exists():
        raise UserError(
            f"{source} is already quantized; give its 16-bit original, "
            "or repack an NVFP4 checkpoint with llama.cpp's convert_hf_to_gguf.py."
        )
    if not _weight_bytes(folder):
        raise UserError(f"{source} has no weights in safetensors or PyTorch files; download the whole model.")
    return folder


def convert(folder: Path, origin: Path, scratch: Path) -> Path:
    """Write the model in `folder` as a GGUF file in `scratch`. Messages name the model as `origin`."""
    _require_extra()
    converter = sdist_dir() / "vendor/llama.cpp/convert_hf_to_gguf.py"
    out, log, size = scratch / "converted.gguf", scratch / "converter.log", _weight_bytes(folder)
    require_room(scratch, size)
    notice(f"Converting {origin} to GGUF")
    # A relative name, because the converter reads braces in its output path as a template.
    options = ["--outtype=auto", f"--outfile={out.name}", f"--model-name={origin.resolve().name}"]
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
        lines = log.read_text(errors="replace").strip().splitlines()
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
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{name} is not a local path, and fetching it from Hugging Face failed ({cause}); "
            "check the name and the network, or run `hf auth login` for a gated model."
        ) from error
