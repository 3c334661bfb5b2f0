"""What every check runs on: a pair of builds, and an environment that the user's shell cannot change in silence."""

import hashlib
import os
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.console import notice
from ggml_flashrt.host.binding import LIBRARY_VARIABLE
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.builds import Builds, library_path
from ggml_flashrt.host.probe import Probe, Window
from ggml_flashrt.host.tools import Command, cause

DISABLE_ALL = "GGML_CUDA_FLASHRT_DISABLE"
INVARIANT = "GGML_FLASHRT_INVARIANT"
STAND_IN = "GGML_FLASHRT_AS"
MMA_PREFILL = "GGML_FLASHRT_MMA_PREFILL"
OFF_LIST = "GGML_FLASHRT_OFF"
ON_FIRST_PROMPT = "GGML_FLASHRT_ON_FIRST_PROMPT"
OVER_FP4 = "GGML_FLASHRT_OVER_FP4"
AS_IF_TIMED = {OVER_FP4: "1"}  # for a check that must reach the windows which wait for a timing
# The overlay's switches, and the variables that stand in for the flags of the host's programs.
VOIDING_PREFIXES = ("FRT_", "GGML_FLASHRT_", "GGML_CUDA_FLASHRT_", "LLAMA_ARG_", "TEST_ARG_")
HOST_PREFIXES = ("GGML_", "LLAMA_", "CUDA_VISIBLE_DEVICES")
SECRETS = ("LLAMA_API_KEY",)  # a check would print and record it, and its own servers would ask for it
LOCATIONS = (CACHE_VARIABLE, PREBUILT_VARIABLE, LIBRARY_VARIABLE)  # they change no result
CONFIG_HOME = "XDG_CONFIG_HOME"
CONFIG = Path("llama.cpp", "config.ini")  # flags for the host's programs, under the user's and the system's folder
SYSTEM_CONFIG_HOME = Path("/etc")


def ignored_variables() -> list[str]:
    """The variables in the user's environment that a check does not pass on."""
    return sorted(name for name in os.environ if name.startswith(VOIDING_PREFIXES + SECRETS) and name not in LOCATIONS)


def ignored_config(settings: Mapping[str, str]) -> Path | None:
    """The user's config.ini, if there is one and a check's programs do not read it."""
    path = Path(os.environ.get(CONFIG_HOME) or os.path.expanduser("~/.config"), CONFIG)  # noqa: PTH111 (never raises)
    return path if CONFIG_HOME not in settings and os.access(path, os.R_OK) else None


@dataclass(frozen=True)
class Rig:
    builds: Builds
    settings: Mapping[str, str] = field(default_factory=dict)  # variables that the user set on purpose
    verbose: bool = False

    @cached_property
    def windows(self) -> list[Window]:
        return Probe(self.builds.probe).windows()

    @property
    def stands_in(self) -> bool:
        """Whether the overlay takes the kernels and limits of another GPU."""
        return self.settings.get(STAND_IN, "") not in ("", "0")

    def switched_off(self) -> list[str]:
        """The windows that the user's settings turn off."""
        switches = {name for name, value in self.settings.items() if value not in ("", "0")}
        return [window.name for window in self.windows if switches & {DISABLE_ALL, window.switch}]

    def variables(self) -> dict[str, str]:
        """The settings, the inherited variables that steer the host, and `configs`. They reach both builds."""
        skipped = (*ignored_variables(), *LOCATIONS)
        names = [name for name in os.environ if name.startswith(HOST_PREFIXES) and name not in skipped]
        return {name: os.environ[name] for name in sorted(names)} | dict(self.settings) | self.configs()

    def configs(self) -> dict[str, str]:
        """A digest, since it may hold a secret, of each config.ini that is read. The system's cannot be hidden."""
        paths = {str(SYSTEM_CONFIG_HOME / CONFIG): SYSTEM_CONFIG_HOME / CONFIG}
        if CONFIG_HOME in self.settings:
            paths[f"${CONFIG_HOME}/{CONFIG}"] = Path(self.settings[CONFIG_HOME] or Path.home() / ".config", CONFIG)
        return {
            name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
            for name, path in paths.items()
            if os.access(path, os.R_OK)
        }

    def environment(self, build: Path, switches: Mapping[str, str]) -> dict[str, str]:
        """The environment of a process of `build`. `switches` are the check's own, and have the last word."""
        ignored = ignored_variables()
        inherited = {name: value for name, value in os.environ.items() if name not in ignored}
        return {**inherited, CONFIG_HOME: os.devnull, **library_path(build), **self.settings, **switches}

    def run(
        self, build: Path, program: str, arguments: Command, switches: Mapping[str, str]
    ) -> subprocess.CompletedProcess[str]:
        """Run one of the host's programs to its end."""
        done = subprocess.run(
            [build / program, *arguments],
            env=self.environment(build, switches),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        self.show(done.stdout + done.stderr)
        return done

    def show(self, log: str) -> None:
        if self.verbose:
            notice(log)


def describe_exit(status: int, log: str) -> str:
    """How and why a process ended badly."""
    ending = f"status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
    return f"{cause(log)} ({ending})"
