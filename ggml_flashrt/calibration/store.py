"""The calibration cache: one JSON file for each model and sequence length."""

import hashlib
import json
import os
from dataclasses import asdict, fields
from pathlib import Path

from ggml_flashrt.calibration.fidelity import Fidelity
from ggml_flashrt.calibration.scales import Calibration, Key
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output, require_writable
from ggml_flashrt.models.inspect import Model

FORMAT = "ggml-flashrt/calibration"
FORMAT_VERSION = 1
FOLDER_VARIABLE = "GGML_FLASHRT_CALIBRATION_DIR"
DEFAULT_FOLDER = "~/.flash_rt/calibration"
HASH_DIGITS = 16
HEAD_BYTES = 1 << 16
TENSOR_SAMPLE_BYTES = 1 << 12


def checkpoint_hash(model: Model) -> str:
    """Covers the middle of every tensor too, because two fine-tunes of one base share a header and a size."""
    digest = hashlib.sha256()
    for path in model.files:
        with path.open("rb") as file:
            digest.update(file.read(HEAD_BYTES) + path.stat().st_size.to_bytes(8, "little"))
            for tensor in model.tensors:
                if tensor.file == path:
                    size = min(tensor.nbytes, TENSOR_SAMPLE_BYTES)
                    digest.update(os.pread(file.fileno(), size, tensor.offset + (tensor.nbytes - size) // 2))
    return digest.hexdigest()[:HASH_DIGITS]


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:HASH_DIGITS]


def cache_file(folder: Path | None, checkpoint: str, sequence_length: int) -> Path:
    folder = folder or Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)
    return folder.expanduser() / f"{checkpoint}_Se{sequence_length}.json"


def prepare(path: Path) -> None:
    """Make the folder, and refuse now a file that could not be written after long work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {path.parent}: {error.strerror}; choose another calibration folder.") from error
    require_writable(path)


def save(path: Path, calibration: Calibration) -> None:
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(_document(calibration), indent=2, allow_nan=False) + "\n", encoding="utf-8")


def load(path: Path, key: Key) -> Calibration | None:
    """The calibration in `path`, if the file is what `save` would write for `key` and those results."""
    try:
        stored = json.loads(path.read_bytes())
        fidelity = {name: Fidelity(**figures) for name, figures in stored["fidelity"].items()}
        content = stored | {"key": key, "fidelity": fidelity}
        calibration = Calibration(*(content[field.name] for field in fields(Calibration)))
        return calibration if stored == _document(calibration) else None
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        return None


def _document(calibration: Calibration) -> dict[str, object]:
    results = asdict(calibration)
    key = results.pop("key")
    content = {"format": FORMAT, "version": FORMAT_VERSION, **key, **results, "alphas": calibration.alphas}
    return content | {"checksum": json_hash(content)}
