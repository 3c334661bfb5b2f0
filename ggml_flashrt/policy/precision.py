"""Switching a loaded network between its forms: as written, folded, measuring, and in FP8."""

import ctypes
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from ggml_flashrt.calibration.emulation import EMULATE, Scales, emulated, overlay_file, saturated_in_windows
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.driver import only_hoppers
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.policy.library import Form, Network

NO_FP8 = {"FRT_FP8": "0"}


class Precision:
    """FP8 runs in the windows on Hopper. Anywhere else the CPU emulates it, which serves only to check the scales."""

    def __init__(self, network: Network, build: Path) -> None:
        self._builds = Builds(build.parent)
        if build != self._builds.flashrt:
            raise UserError("stock ggml has no FP8; leave out the one or the other.")
        self.network = network
        self._emulation = ExitStack()
        self._saturated: Counter[str] = Counter()
        self._products = 0  # in FP8
        self.probe = Probe(self._builds.probe)
        self.in_windows = network.device != "CPU" and only_hoppers()

    def use(self, form: Form, switches: Mapping[str, str] = NO_FP8) -> str:
        """Returns what the form before it logged."""
        log = self.network.restart(form, switches)
        self._emulation.close()
        return log

    def use_fp8(self, scales: Scales, fingerprints: Mapping[str, str]) -> None:
        self._products, self._saturated = len(scales), Counter()
        with ExitStack() as stack:
            if self.in_windows:
                path = stack.enter_context(overlay_file(scales, fingerprints))
                self.use(Form(folded=True), {"FRT_FP8": str(path)})
            else:
                state = stack.enter_context(emulated(self._builds, scales, self._saturated))
                callback = ctypes.cast(self.probe.library[EMULATE], ctypes.c_void_p)
                self.use(Form(folded=True, callback=callback, state=ctypes.addressof(state)))
                self._emulation = stack.pop_all()

    def end_fp8(self) -> dict[str, int]:
        """The saturated values of each product since `use_fp8`. It is an error if the windows never ran."""
        log = self.use(Form(folded=True))
        return saturated_in_windows(log) if self.in_windows and self._products else dict(+self._saturated)
