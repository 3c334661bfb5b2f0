"""A golden: a server's answers, and the setup for which alone they hold."""

import ctypes
import hashlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from ggml_flashrt.documents import read_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.protocols import Completion
from ggml_flashrt.host.binding import load_binding
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model


@dataclass(frozen=True)
class Golden:
    answers: dict[str, Completion]
    from_stock: list[str]  # the other answers are FlashRT's own
    fired: list[str]
    server: dict[str, str]  # what it told of itself
    setup: dict[str, str]  # last, so that a file cut short anywhere is refused


def golden_path(folder: Path, name: str, rig: Rig) -> Path:
    return folder / f"{name}.{re.sub(r'[^a-z0-9]+', '-', _device(rig).lower())}.yaml"


def describe_setup(rig: Rig, model: Model, flags: Sequence[str]) -> dict[str, str]:
    digests = []
    for path in model.files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    inherited = {name: value for name, value in rig.variables().items() if name.startswith("GGML_")}
    variables = sorted(f"{name}={value}" for name, value in (inherited | dict(rig.settings) | rig.configs()).items())
    return {
        "model_sha256": " ".join(digests),
        "host": read_pin().commit,
        "build": _build_flags(rig),
        "server_flags": shlex.join(flags) or "none",
        "variables": shlex.join(variables) or "none",
        "device": _device(rig),
        "cuda": _cuda_version(rig) if rig.builds.has_cuda else "none",
    }


def read_golden(path: Path, setup: Mapping[str, str]) -> Golden:
    if not path.exists():
        raise UserError(f"the e2e gate did not run, as there is no {path}; record it with --update-golden.")
    golden = read_document(path, "golden", Golden)
    require_same(path, _deciding(golden.setup), _deciding(setup))
    return golden


def require_same(path: Path, recorded: Mapping[str, str], found: Mapping[str, str]) -> None:
    for key in {**found, **recorded}:
        if recorded.get(key) != found.get(key):
            raise UserError(
                f"the e2e gate did not run, as {path} is for {key} {recorded.get(key)!r}, not {found.get(key)!r}; "
                "match that setup, or record this one with --update-golden."
            )


def differences(golden: Mapping[str, Completion], answers: Mapping[str, Completion]) -> Iterator[str]:
    """The first difference in each answer."""
    for name, answer in answers.items():
        wanted = golden.get(name, Completion([], []))
        steps = zip_longest(zip_longest(answer.tokens, answer.top), zip_longest(wanted.tokens, wanted.top))
        for step, (found, recorded) in enumerate(steps):
            if found != recorded:
                yield f"{name} request, step {step}: token and log-probabilities {found}, but the golden has {recorded}"
                break


def _deciding(setup: Mapping[str, str]) -> dict[str, str]:
    """Which other cache types a build has kernels for does not decide an answer; a lost kernel shows in one."""
    return {key: re.sub(r" \| FA_QUANTS = \S+", "", value) if key == "build" else value for key, value in setup.items()}


def _device(rig: Rig) -> str:
    return " + ".join(device.name for device in rig.builds.devices) or "CPU"


def _build_flags(rig: Rig) -> str:
    """The host's account of its backends. Where a GPU computes, the CPU's features do not count."""
    flags = load_binding(rig.builds.flashrt).llama_print_system_info().decode()
    if rig.builds.devices:
        flags = flags.partition("CPU :")[0]
    return flags.strip(" |") or "none"


def _cuda_version(rig: Rig) -> str:
    version = ctypes.c_int()
    if status := ctypes.CDLL(str(rig.builds.flashrt / "libggml-cuda.so")).cudaRuntimeGetVersion(ctypes.byref(version)):
        raise UserError(f"CUDA does not tell its version (error {status}); check the driver, or use a --cpu build.")
    return f"{version.value // 1000}.{version.value % 1000 // 10}"
