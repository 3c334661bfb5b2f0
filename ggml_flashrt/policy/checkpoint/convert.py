"""A checkpoint's folder to one GGUF."""

from dataclasses import replace
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.checkpoint.lerobot import read_lerobot
from ggml_flashrt.policy.checkpoint.openpi import read_openpi
from ggml_flashrt.policy.checkpoint.settings import settings_of, unsupported
from ggml_flashrt.policy.checkpoint.weights import Weights
from ggml_flashrt.policy.file import write_policy_file
from ggml_flashrt.policy.tokenizer import read_tokenizer


def convert_checkpoint(
    folder: Path,
    out: Path,
    kind: str = "BF16",
    tokenizer: Path | None = None,
    stats: Path | None = None,
    state_form: str | None = None,
    chunk: int | None = None,
) -> str:
    """Returns a line for the user."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; give the folder of a lerobot or openpi checkpoint.")
    weights = Weights(folder)
    if _is_from_lerobot(folder):
        if stats:
            raise UserError(f"{folder} is a lerobot checkpoint, whose processors have its statistics; drop --stats.")
        settings, processing = read_lerobot(folder)
    else:
        settings, processing = read_openpi(folder, stats, chunk)
        if state_form is None:
            raise UserError(
                "an openpi checkpoint does not record whether its prompt holds the state; "
                "give --state none if it was trained without (as pi05_libero), or else --state plain."
            )
    sizes = weights.measure(replace(settings, chunk=chunk or settings.chunk))
    processing = replace(processing, state_form=state_form or processing.state_form)
    for part, scaling in (("state", processing.state), ("action", processing.actions)):
        if not 1 <= len(scaling) <= sizes.action_width:
            raise unsupported(folder, f"{len(scaling)} {part} values in a model that is {sizes.action_width} wide")
    if max(processing.relative, default=0) >= len(processing.state):
        raise unsupported(folder, "relative actions in dimensions that the state lacks")
    data = read_tokenizer(tokenizer, folder, sizes.vocabulary)
    return write_policy_file(out, folder.resolve().name, sizes, processing, data, weights.read, kind)


def _is_from_lerobot(folder: Path) -> bool:
    if not (path := folder / "config.json").exists():
        return (folder / "policy_preprocessor.json").exists()
    with settings_of(path) as config:
        if "model_type" in config:
            raise UserError(f"{folder} was saved by transformers; give a checkpoint of lerobot or openpi.")
        return "type" in config
