"""GPUs by name, for a machine that is not this one. The figures are those of NVIDIA's data sheets."""

import re
from dataclasses import dataclass

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.graph import Gpu

SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 110: 227, 120: 99, 121: 99}
VARIANTS = {"ti", "super", "laptop", "mobile", "pcie", "nvl", "40gb"}  # each makes another card of a name
# The architecture, the SMs, the memory's GB/s and its GiB.
SPECIFICATIONS = {
    "V100": (70, 80, 900, 32),
    "T4": (75, 40, 320, 16),
    "RTX 2080 Ti": (75, 68, 616, 11),
    "A100": (80, 108, 2039, 80),
    "A100 PCIe": (80, 108, 1935, 80),
    "A100 40GB": (80, 108, 1555, 40),
    "RTX 3060": (86, 28, 360, 12),
    "RTX 3080": (86, 68, 760, 10),
    "RTX 3090": (86, 82, 936, 24),
    "RTX 3090 Ti": (86, 84, 1008, 24),
    "RTX A6000": (86, 84, 768, 48),
    "L4": (89, 58, 300, 24),
    "L40S": (89, 142, 864, 48),
    "RTX 4080": (89, 76, 717, 16),
    "RTX 4090": (89, 128, 1008, 24),
    "RTX 6000 Ada": (89, 142, 960, 48),
    "H100": (90, 132, 3350, 80),
    "H100 PCIe": (90, 114, 2000, 80),
    "H200": (90, 132, 4800, 141),
    "B200": (100, 148, 7700, 180),
    "Thor": (110, 20, 273, 128),
    "RTX 5060 Ti": (120, 36, 448, 16),
    "RTX 5070 Ti": (120, 70, 896, 16),
    "RTX 5080": (120, 84, 960, 16),
    "RTX 5090": (120, 170, 1792, 32),
    "RTX PRO 6000": (120, 188, 1792, 96),
    "DGX Spark": (121, 48, 273, 128),
    "GB10": (121, 48, 273, 128),
}


@dataclass(frozen=True)
class Card:
    name: str
    gpu: Gpu
    bandwidth: float  # bytes a second; 0 if it is unknown
    memory_bytes: int = 0  # likewise


def find_card(name: str) -> Card:
    """The card that a user or `nvidia-smi` calls `name`."""
    given = _words(name)
    fitting = [known for known in SPECIFICATIONS if _words(known) <= given and not (given - _words(known)) & VARIANTS]
    if len(fitting) != 1:
        raise UserError(f"no GPU is known as {name!r}; run doctor on it, or name one of {', '.join(SPECIFICATIONS)}.")
    arch, sm_count, gigabytes_a_second, gibibytes = SPECIFICATIONS[fitting[0]]
    return Card(fitting[0], Gpu(arch, sm_count, SHARED_KIB[arch] << 10), gigabytes_a_second * 1e9, gibibytes << 30)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"rtx|(?<=\d)(?=ti\b)", " ", name.lower())))
