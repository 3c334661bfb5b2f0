"""A server's device memory, as nvidia-smi reports it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.tools import run_quietly

LAST_SHARE = 5  # the last fifth of the readings is the end of the run
FIX = "add --no-memory to soak without that check"


@dataclass(frozen=True)
class Memory:
    """In MiB."""

    of: str
    warm_up_peak: int
    peak: int
    end: int  # the least of the last readings: captured CUDA graphs come and go, but a leak raises the floor

    @property
    def growth(self) -> int:
        return self.end - self.warm_up_peak


class Gauge:
    """Reads one process's memory or, where the driver does not list it (as in a container), that of all GPUs."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._whole = not self._of_process()
        if self._whole and not self._of_gpus():
            raise UserError(f"nvidia-smi reports no device memory here; {FIX}.")

    def read(self) -> int | None:
        """None if the driver gives no figure this time. Taken for zero, that would hide a leak."""
        used = self._of_gpus() if self._whole else self._of_process()
        return sum(used) if used else None

    def summarize(self, warm_up: Sequence[int], later: Sequence[int]) -> Memory:
        if not warm_up or not later:
            raise UserError(f"nvidia-smi stopped reporting the server's device memory; {FIX}.")
        end = min(later[-max(1, len(later) // LAST_SHARE) :])
        return Memory("all GPUs' programs" if self._whole else "the server", max(warm_up), max(later), end)

    def _of_process(self) -> list[int]:
        return [used for pid, used in _query("--query-compute-apps=pid,used_memory") if pid == self._pid]

    def _of_gpus(self) -> list[int]:
        return [used for _index, used in _query("--query-gpu=index,memory.used")]


def _query(columns: str) -> list[tuple[int, int]]:
    """The rows that are two numbers. Where the driver has no figure, it prints [N/A]."""
    if not shutil.which("nvidia-smi"):
        raise UserError(f"nvidia-smi, which reads device memory, is not on the PATH; {FIX}.")
    listing = run_quietly(["nvidia-smi", columns, "--format=csv,noheader,nounits"], "nvidia-smi failed", FIX)
    rows = (line.partition(", ") for line in listing.splitlines())
    return [(int(key), int(used)) for key, _, used in rows if key.isdecimal() and used.isdecimal()]
