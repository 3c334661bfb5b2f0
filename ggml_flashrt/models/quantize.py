"""Quantize a trained model to two-level NVFP4."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output
from ggml_flashrt.models import huggingface
from ggml_flashrt.models.conversion import converted_chunks
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.metadata import nvfp4_keys
from ggml_flashrt.models.selection import Choice, choose_types
from ggml_flashrt.models.tensors import BLOCK_SIZES
from ggml_flashrt.models.writer import write_gguf

_MAX_THREADS = 8  # they take turns at the interpreter between numpy calls


def quantize_model(source: Path, out: Path) -> list[Choice]:
    """Quantize a GGUF file, or a Hugging Face folder or name, to `out`. Return what became of each tensor."""
    with atomic_output(out) as temporary:
        if not source.is_dir() and not huggingface.is_hub_name(source):
            model = check_model(source)
            _refuse_to_overwrite(out, model.files)
            return _quantize_gguf(model, source, temporary)
        folder = huggingface.model_folder(source)
        _refuse_to_overwrite(out, (file for file in folder.iterdir() if file.suffix != ".gguf"))
        with TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
            converted = huggingface.convert(folder, source, Path(scratch))
            return _quantize_gguf(check_model(converted), source, temporary)


def _refuse_to_overwrite(out: Path, inputs: Iterable[Path]) -> None:
    if out.exists() and any(file.exists() and out.samefile(file) for file in inputs):
        raise UserError(f"{out} is part of the input, which would be lost; give another name for the output.")


def _quantize_gguf(model: Model, origin: Path, path: Path) -> list[Choice]:
    for tensor in model.tensors:
        if BLOCK_SIZES[tensor.type][0] > 1 or tensor.type == "F8_E4M3":
            raise UserError(
                f"{origin} is already quantized ({tensor.name} is {tensor.type}); give its F32, F16 or BF16 original."
            )
    choices = choose_types(model)
    if not any(choice.target.type == "NVFP4" for choice in choices):
        largest = max(choices, key=lambda choice: (".attn_" in choice.source.name, choice.source.nbytes))
        raise UserError(
            f"no tensor of {origin} can become NVFP4 ({largest.source.name}: {largest.kept_because}); "
            "use llama-quantize for this model."
        )
    tensors = []
    for choice in choices:
        tensors.append(choice.target)
        if choice.target.type == "NVFP4":
            tensors.append(choice.target.scale_tensor())
    unsplit = {key: value for key, value in model.metadata.items() if not key.startswith("split.")}
    threads = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        chunks = (chunk for choice in choices for chunk in converted_chunks(choice, origin, threads))
        write_gguf(path, unsplit | nvfp4_keys(tensors), tensors, chunks)
    finally:
        threads.shutdown(cancel_futures=True)
    return choices
