"""The calibration cache: one JSON file for each model and sequence length."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path

from ggml_flashrt.calibration.fidelity import Fidelity
from ggml_flashrt.calibration.scales import Calibration, Key
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output, require_writable
from ggml_flashrt.models.inspect import Model, StoredTensor

FORMAT = "ggml-flashrt/calibration"
FORMAT_VERSION = 1
FOLDER_VARIABLE = "GGML_FLASHRT_CALIBRATION_DIR"
DEFAULT_FOLDER = "~/.flash_rt/calibration"
HASH_DIGITS = 16
HEAD_BYTES = 1 << 16
TENSOR_SAMPLE_BYTES = 1 << 12


def middle_bytes(tensor: StoredTensor) -> bytes:
    size = min(tensor.nbytes, TENSOR_SAMPLE_BYTES)
    with tensor.file.open("rb") as file:
        return os.pread(file.fileno(), size, tensor.offset + (tensor.nbytes - size) // 2)


def checkpoint_hash(model: Model) -> str:
    """Covers the middle of every tensor too, because two fine-tunes of one base share a header and a size."""
    digest = hashlib.sha256()
    for path in model.files:
        with path.open("rb") as file:
            digest.update(file.read(HEAD_BYTES) + path.stat().st_size.to_bytes(8, "little"))
        for tensor in model.tensors:
            if tensor.file == path:
                digest.update(middle_bytes(tensor))
    return digest.hexdigest()[:HASH_DIGITS]


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:HASH_DIGITS]


def cache_file(folder: Path | None, checkpoint: str, sequence_length: int) -> Path:
    folder = folder or Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)
    return folder.expanduser() / f"{checkpoint}_Se{sequence_length}.json"


def newest_for(checkpoint: str) -> Path | None:
    """The model's latest whole calibration in the default folder, of any sequence length."""
    files = cache_file(None, checkpoint, 0).parent.glob(f"{checkpoint}_Se*.json")
    return max(filter(read, files), key=lambda path: path.stat().st_mtime_ns, default=None)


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
    calibration = read(path)
    return calibration if calibration and calibration.key == key else None


def read(path: Path) -> Calibration | None:
    """The calibration in `path`, if the file is what `save` would write for it."""
    try:
        stored = json.loads(path.read_bytes())
        key = Key(*(stored[field.name] for field in fields(Key)))
        fidelity = {name: Fidelity(**figures) for name, figures in stored["fidelity"].items()}
        content = stored | {"key": key, "fidelity": fidelity}
        calibration = Calibration(*(content[field.name] for field in fields(Calibration)))
        return calibration if stored == _document(calibration) else None
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        return None


def overlay_fields(
    inputs: Mapping[str, float], weights: Mapping[str, float], fingerprints: Mapping[str, str]
) -> dict[str, object]:
    """The least that the overlay reads of a calibration file, for products that are all in FP8."""
    scales = {"activation_scales": inputs, "weight_scales": weights, "fingerprints": fingerprints}
    return {"format": FORMAT, "version": FORMAT_VERSION, **scales, "kept_in_16_bits": [], "not_covered": []}


def _document(calibration: Calibration) -> dict[str, object]:
    results = asdict(calibration)
    key = results.pop("key")
    content = {"format": FORMAT, "version": FORMAT_VERSION, **key, **results, "alphas": calibration.alphas}
    return content | {"checksum": json_hash(content)}
