"""Calibrating again on a server's first real prompt. The server runs the command, by host patch 0026."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ggml_flashrt.calibration import store
from ggml_flashrt.calibration.calibrator import Calibrator, built_in_samples
from ggml_flashrt.calibration.report import warn_of_shortfalls
from ggml_flashrt.calibration.samples import spread
from ggml_flashrt.console import notice
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.process import python_path
from ggml_flashrt.host.rig import ON_FIRST_PROMPT

MOST_PIECES = 8


def hook_switches(builds: Builds, model: Path, path: Path, ubatch: int) -> dict[str, str]:
    """`path` is the model's calibration for `ubatch`, in the default folder."""
    if _from_users_data(path):
        notice(f"{path} is not from the built-in prompt, so it stays. Remove it to calibrate on a first prompt.")
        return {}
    store.prepare(path)
    notice("After the first prompt of over 128 tokens, the server will pause once to calibrate on it.")
    program = [sys.executable, "-P", "-m", "ggml_flashrt", "calibrate-first-prompt", str(model.absolute()), str(ubatch)]
    # Naming the builds keeps a waiting server from compiling the programs that `serve` left out.
    variables = {PREBUILT_VARIABLE: builds.root, **python_path()}
    return {ON_FIRST_PROMPT: shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *program])}


def calibrate_on_prompt(model: Path, ubatch: int, prompt: Sequence[int]) -> None:
    """The built-in prompt stays a sample, so one client's odd prompt can widen the scales but cannot narrow them."""
    calibrator = Calibrator(model, ubatch)
    if _from_users_data(calibrator.path):
        notice(f"{calibrator.path} has been made from other text since the server's start, so it stays.")
        return
    notice(f"Calibrating on a first prompt of {len(prompt):,} tokens, into {calibrator.path}. Requests wait for that.")
    starts = range(1, len(prompt), ubatch)
    # A model treats its first token apart, so each piece has the prompt's.
    pieces = [[prompt[0], *prompt[start : start + ubatch]] for start in spread(starts, min(len(starts), MOST_PIECES))]
    warn_of_shortfalls(calibrator.calibrate([*built_in_samples(ubatch), *pieces], percentile=100))


def _from_users_data(path: Path) -> bool:
    found = store.read(path)
    return found is not None and found.key.data_hash != store.json_hash(built_in_samples(found.key.sequence_length))
