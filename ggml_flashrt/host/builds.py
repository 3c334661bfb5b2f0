"""A finished pair of builds."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.driver import only_hoppers
from ggml_flashrt.host.tools import prepend_path, run_quietly

PROGRAMS = (
    "llama-server",
    "llama-bench",
    "llama-batched-bench",
    "llama-perplexity",
    "llama-imatrix",
    "test-backend-ops",
)
PROBE_LIBRARY = "libflashrt-probe.so"
DEVICE_LINE = re.compile(r"^\s*(CUDA\d+): (.+) \(\d+ MiB, (\d+) MiB free\)$", re.MULTILINE)
VIRTUAL_DEVICE = re.compile(r" \(dev p(\d+)/v\d+\)$")  # GGML_CUDA_DEVICES makes these


@dataclass(frozen=True)
class Targets:
    """What each build must have, by the names of CMake's targets. The patched one always has the probe too."""

    stock: tuple[str, ...]
    flashrt: tuple[str, ...]

    def __or__(self, other: "Targets") -> "Targets":
        return Targets(tuple(sorted({*self.stock, *other.stock})), tuple(sorted({*self.flashrt, *other.flashrt})))

    def covers(self, other: "Targets") -> bool:
        return set(self.stock) >= set(other.stock) and set(self.flashrt) >= set(other.flashrt)


EVERYTHING = Targets(PROGRAMS, (*PROGRAMS, "flashrt-policy"))
# Stock's libraries are the self-check's reference, and its llama-bench lists the devices.
SERVER = Targets(stock=("llama-bench",), flashrt=("llama-server",))


@dataclass(frozen=True)
class Device:
    backend: str  # ggml's name for it, such as CUDA0
    name: str
    free_bytes: int

    @property
    def card(self) -> str:
        """The name of its GPU, which several virtual devices may share."""
        return VIRTUAL_DEVICE.sub("", self.name)

    @property
    def gpu(self) -> int:
        """CUDA's number for that GPU."""
        return int(found[1] if (found := VIRTUAL_DEVICE.search(self.name)) else self.backend.removeprefix("CUDA"))


@dataclass(frozen=True)
class Builds:
    """A folder that holds `stock/` and `flashrt/`, each with the host's programs and libraries."""

    root: Path

    @property
    def stock(self) -> Path:
        return self.root / "stock"

    @property
    def flashrt(self) -> Path:
        return self.root / "flashrt"

    @property
    def probe(self) -> Path:
        return self.flashrt / PROBE_LIBRARY

    @property
    def python(self) -> Path:
        """Python packages that travel with prebuilt builds."""
        return self.root / "python"

    @property
    def has_cuda(self) -> bool:
        return any((build / "libggml-cuda.so").exists() for build in (self.stock, self.flashrt))

    @cached_property
    def devices(self) -> list[Device]:
        """The GPUs that these builds can use: none for CPU builds, whatever the machine has."""
        listing = run_quietly(
            [self.stock / "llama-bench", "--list-devices"],
            f"the builds in {self.root} do not start",
            "CUDA builds need NVIDIA's driver and the CUDA libraries on the library path",
            os.environ | library_path(self.stock),
        )
        return [Device(backend, name, int(free) << 20) for backend, name, free in DEVICE_LINE.findall(listing)]

    @property
    def on_hopper(self) -> bool:
        """Whether the prefill and FP8 windows can run."""
        return bool(self.devices) and only_hoppers()

    @property
    def free_device_bytes(self) -> int:
        return sum(device.free_bytes for device in self.devices)

    def require_gpu(self, job: str) -> Device:
        if not self.devices:
            raise UserError(f"{job} did not run: no window can run without a GPU; use a CUDA build on an NVIDIA GPU.")
        return self.devices[0]


def library_path(build: Path) -> dict[str, str]:
    """The setting that keeps another llama.cpp on the user's library path from standing in for `build`'s own."""
    return prepend_path("LD_LIBRARY_PATH", build)
