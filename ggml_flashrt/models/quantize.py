"""Quantize a trained model to two-level NVFP4."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output, require_writable
from ggml_flashrt.models import huggingface
from ggml_flashrt.models.collection import collect
from ggml_flashrt.models.conversion import converted_chunks
from ggml_flashrt.models.host_quantizer import HOST_TYPES, load_quantizers
from ggml_flashrt.models.imatrix import CHUNK_TOKENS, Imatrix, read_imatrix, require_made_for
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.metadata import nvfp4_keys
from ggml_flashrt.models.selection import Choice, Override, choose_types
from ggml_flashrt.models.tensors import BLOCK_SIZES, EMBEDDING, Tensor
from ggml_flashrt.models.writer import write_gguf
from ggml_flashrt.text import read_text_file

DEFAULT_CHUNKS = 64
_MAX_THREADS = 8  # they take turns at the interpreter between numpy calls


@dataclass(frozen=True)
class Options:
    imatrix: Path | None = None
    text: Path | None = None  # to make an importance matrix from
    chunks: int = DEFAULT_CHUNKS  # of the text, at most
    save_imatrix: Path | None = None
    overrides: tuple[Override, ...] = ()
    mixed: bool = False

    def __post_init__(self) -> None:
        if self.imatrix and self.text:
            raise UserError("--imatrix and -f each give an importance matrix; use one of them.")
        if not self.text and (self.save_imatrix or self.chunks != DEFAULT_CHUNKS):
            raise UserError("--save-imatrix and --chunks need a text; give it with -f TEXT.")


def quantize_model(source: Path, out: Path, options: Options | None = None) -> list[Choice]:
    """Quantize a GGUF file, or a Hugging Face folder or name, to `out`. Return what became of each tensor."""
    options = options or Options()
    outputs = [out, *filter(None, [options.save_imatrix])]
    inputs = list(filter(None, [options.imatrix, options.text]))
    with atomic_output(out) as temporary, ExitStack() as stack:
        if options.save_imatrix:
            require_writable(options.save_imatrix)
        text = read_text_file(options.text) if options.text else ""
        imatrix = read_imatrix(options.imatrix) if options.imatrix else None
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.")))
        checkpoint = None
        if source.is_dir() or huggingface.is_hub_name(source):
            checkpoint = huggingface.open_checkpoint(source)
            if checkpoint.nvfp4 and options != Options():
                raise UserError(f"{source} is NVFP4 already, and keeps its values; give no options, or its original.")
            inputs += [file for file in checkpoint.folder.rglob("*") if file.suffix != ".gguf"]
            _refuse_to_overwrite(outputs + [projector_path(out)] * checkpoint.has_tower, inputs)
            model = check_model(huggingface.convert(checkpoint.folder, source, scratch))
        else:
            model = check_model(source)
            _refuse_to_overwrite(outputs, [*inputs, *model.files])

        if checkpoint and checkpoint.nvfp4:
            choices = _keep_whole(model, source, temporary)
        else:
            choices = _choose(model, source, options)
            if text:
                imatrix = _make_imatrix(model, choices, text, options, scratch)
            _write(model, source, choices, imatrix, temporary)
        if checkpoint and checkpoint.has_tower:
            _write_projector(checkpoint.folder, source, scratch, projector_path(out))
    return choices


def projector_path(out: Path) -> Path:
    return out.with_name(f"mmproj-{out.name}")


def _refuse_to_overwrite(outputs: list[Path], inputs: Iterable[Path]) -> None:
    present = [file for file in inputs if file.exists()]
    for index, out in enumerate(outputs):
        if out.exists() and any(map(out.samefile, present)):
            raise UserError(f"{out} is part of the input, which would be lost; give another name for the output.")
        if out.resolve() in map(Path.resolve, outputs[:index]):
            raise UserError(f"{out} would be written twice; give --save-imatrix another name.")


def _keep_whole(model: Model, origin: Path, path: Path) -> list[Choice]:
    if "NVFP4" not in model.quantized_types:
        raise UserError(f"{origin} is already quantized, and its weights are not NVFP4; give its 16-bit original.")
    model.files[0].replace(path)
    return [Choice(tensor, tensor, "as in the NVFP4 checkpoint") for tensor in model.tensors]


def _choose(model: Model, origin: Path, options: Options) -> list[Choice]:
    for tensor in model.tensors:
        if tensor.type != "Q8_0" and (BLOCK_SIZES[tensor.type][0] > 1 or tensor.type == "F8_E4M3"):
            raise UserError(
                f"{origin} is already quantized ({tensor.name} is {tensor.type}); give its F32, F16 or BF16 original."
            )
    choices = choose_types(model, options.overrides, options.mixed)
    if not any(choice.target.type == "NVFP4" for choice in choices):
        largest = max(choices, key=lambda choice: (".attn_" in choice.source.name, choice.source.nbytes))
        reason = largest.kept_because or f"{largest.target.type}, {largest.changed_because}"
        raise UserError(
            f"no tensor of {origin} can become NVFP4 ({largest.source.name}: {reason}); "
            "use llama-quantize for this model."
        )
    if "Q8_0" in model.quantized_types:
        notice(f"Warning: {origin} is Q8_0, so its weights are rounded twice. Its 16-bit original is a better source.")
    if any(choice.target.type in HOST_TYPES for choice in choices):
        load_quantizers()
    return choices


def _make_imatrix(model: Model, choices: list[Choice], text: str, options: Options, scratch: Path) -> Imatrix:
    # A saved matrix should also serve a later run with other types.
    uses = choices + choose_types(model) if options.save_imatrix else choices
    correlated = {choice.target.name for choice in uses if choice.target.type == "NVFP4"}
    path = options.save_imatrix or scratch / "imatrix.gguf"
    assert options.text
    with atomic_output(path) as temporary:
        chunks = collect(model, text, options.text.name, options.chunks, correlated, temporary)
    notice(f"The importance matrix is from the first {chunks * CHUNK_TOKENS:,} tokens of {options.text}.")
    return read_imatrix(path)


def _write(model: Model, origin: Path, choices: list[Choice], imatrix: Imatrix | None, path: Path) -> None:
    weighed = [choice.target for choice in choices if choice.target.type in ("NVFP4", *HOST_TYPES)]
    weighed = [tensor for tensor in weighed if tensor.name != EMBEDDING]  # its rows are looked up
    if imatrix:
        require_made_for(imatrix, model, origin)
        for line in imatrix.fallbacks(weighed):
            notice(line)
    tensors: list[Tensor] = []
    for choice in choices:
        tensors.append(choice.target)
        if choice.target.type == "NVFP4":
            tensors.append(choice.target.scale_tensor())
    unsplit = {key: value for key, value in model.metadata.items() if not key.startswith("split.")}
    threads = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))

    def chunks() -> Iterator[np.ndarray]:
        for choice in choices:
            importance = imatrix.importance(choice.target) if imatrix and choice.target in weighed else None
            yield from converted_chunks(choice, origin, threads, importance)

    try:
        write_gguf(path, unsplit | nvfp4_keys(tensors), tensors, chunks())
    finally:
        threads.shutdown(cancel_futures=True)


def _write_projector(folder: Path, origin: Path, scratch: Path, out: Path) -> None:
    """A failure costs only the tower, so it does not undo the work on the language model."""
    try:
        with atomic_output(out) as temporary:
            huggingface.convert(folder, origin, scratch, projector=True).replace(temporary)
    except UserError as error:
        notice(f"Warning: no projector was written, so the model takes only text: {error.message}")
    else:
        notice(f"Wrote the projector {out}: {out.stat().st_size / 1e6:,.0f} MB. Give it to the server with --mmproj.")
