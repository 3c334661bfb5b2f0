"""The policy, from a raw observation to the robot's actions."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import ensure_builds
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.inputs import Inputs, Observation, Preparer
from ggml_flashrt.policy.library import TARGETS, Network
from ggml_flashrt.policy.robots import fit_robot


class Policy:
    """A Pi0.5 GGUF, on the GPU where there is one. Threads that share it take turns.

    `robot` is libero, droid or aloha; without it, observations have the checkpoint's own keys. `cameras` gives other
    keys, in the model's order. `chunk` replaces the checkpoint's number of actions. `build` is the `stock` or the
    `flashrt` folder of the builds; by default the latter, made if need be.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        robot: str | None = None,
        *,
        cameras: Sequence[str] = (),
        chunk: int | None = None,
        threads: int | None = None,
        build: Path | None = None,
    ) -> None:
        self.file = open_policy_file(Path(path))
        self.robot = fit_robot(self.file, robot, cameras)
        self.chunk = chunk or self.file.sizes.chunk
        self._preparer = Preparer(self.file, self.robot, self.chunk)
        self._scaling = self.file.processing.actions.first(self.robot.actions)
        self._lock = threading.Lock()
        self.network = Network(build or ensure_builds(targets=TARGETS).flashrt, self.file.path, self.chunk, threads)

    def infer(self, observation: Observation, noise: np.ndarray | None = None) -> dict[str, Any]:
        """`actions` is [chunk, the robot's dimensions], and finite. `noise` is [chunk, 32], by default Gaussian."""
        with self._lock:
            start = time.perf_counter()
            inputs = self._preparer.prepare(observation, noise)
            actions = self._restore(self.network.infer(inputs.pixels, inputs.tokens, inputs.noise), inputs)
            return {"actions": actions, "policy_timing": {"infer_ms": (time.perf_counter() - start) * 1000}}

    def close(self) -> None:
        with self._lock:
            self.network.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _restore(self, normalised: np.ndarray, inputs: Inputs) -> np.ndarray:
        relative = list(self.robot.relative)
        with np.errstate(all="ignore"):
            actions = self._scaling.restore(normalised[:, : self.robot.actions])
            actions[:, relative] += inputs.state[relative]
            actions = self.robot.from_model(actions).astype(np.float32)
        if not np.isfinite(actions).all():
            raise UserError("the model gave actions that are not finite; check its file, and prefer BF16 to F16.")
        return actions
