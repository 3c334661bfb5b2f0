"""The policy, from a raw observation to the robot's actions."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ggml_flashrt.calibration.calibrator import MAX_SAMPLES, PERCENTILE
from ggml_flashrt.calibration.scales import Calibration
from ggml_flashrt.calibration.spec import TensorSpec
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import ensure_builds
from ggml_flashrt.policy.calibrator import PolicyCalibrator
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.inputs import Inputs, Observation, Preparer
from ggml_flashrt.policy.library import TARGETS, Form, Network
from ggml_flashrt.policy.precision import Precision
from ggml_flashrt.policy.robots import fit_robot


class Policy:
    """A Pi0.5 GGUF, on the GPU where there is one. Threads that share it take turns.

    `robot` is libero, droid or aloha; without it, observations have the checkpoint's own keys. `cameras` gives other
    keys, in the model's order. `chunk` replaces the checkpoint's number of actions. `build` is the `stock` or the
    `flashrt` folder of the builds; by default the latter, made if need be. `max_tokens` cuts prompts elsewhere.

    `fold` turns the expert's adaRMS shifts into biases of its products. `fp8`, which implies it, is a
    calibration file, or True for the one in `folder`, by default the calibration cache. With none there, the policy
    calibrates on zero images, and again on its first real observation.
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
        max_tokens: int | None = None,
        fold: bool = False,
        fp8: bool | str | os.PathLike[str] = False,
        folder: Path | None = None,
    ) -> None:
        self.file = open_policy_file(Path(path)).cut_at(max_tokens)
        self.robot = fit_robot(self.file, robot, cameras)
        self.chunk = chunk or self.file.sizes.chunk
        self._preparer = Preparer(self.file, self.robot, self.chunk)
        self._scaling = self.file.processing.actions.first(self.robot.actions)
        self._lock = threading.Lock()
        self._fold, self._fp8, self._folder = fold, bool(fp8), folder
        self._build = build or ensure_builds(targets=TARGETS).flashrt
        self.network = Network(self._build, self.file.path, self.chunk, threads)
        if fp8:
            if not self.precision.in_windows:
                notice("FP8 is emulated on the CPU, which is slow: the windows need a Hopper GPU.")
            self.calibrator.resume(None if fp8 is True else Path(fp8))
        if fp8 or fold:
            self._take_form()

    @cached_property
    def precision(self) -> Precision:
        return Precision(self.network, self._build)

    @cached_property
    def calibrator(self) -> PolicyCalibrator:
        return PolicyCalibrator(self.file, self.robot, self.chunk, self._preparer, self.precision, self._folder)

    @property
    def precision_spec(self) -> dict[str, TensorSpec]:
        return self.calibrator.precision_spec

    def calibrate(
        self,
        observations: Iterable[Observation] | None = None,
        percentile: float = PERCENTILE,
        max_samples: int = MAX_SAMPLES,
        **options: Any,
    ) -> Calibration:
        """Find FP8 scales, on zero images if there are no observations. A policy with `fp8` takes them up at once.

        `options` are those of `Calibrator.calibrate`. Without `held_out`, the samples run again with other noise.
        """
        with self._lock:
            return self._calibrate(observations, percentile, max_samples, **options)

    def warm_up(self, observation: Observation) -> None:
        """As `infer`, but the observation does not count as a real one."""
        with self._lock:
            self._act(self._preparer.prepare(observation))

    def infer(self, observation: Observation, noise: np.ndarray | None = None) -> dict[str, Any]:
        """`actions` is [chunk, the robot's dimensions], and finite. `noise` is [chunk, 32], by default Gaussian."""
        with self._lock:
            start = time.perf_counter()
            inputs = self._preparer.prepare(observation, noise, reuse=True)
            if self._fp8 and self.calibrator.awaits(inputs):
                self._replace_blank_scales(observation, inputs)
            actions = self._act(inputs)
            return {"actions": actions, "policy_timing": {"infer_ms": (time.perf_counter() - start) * 1000}}

    def close(self) -> None:
        with self._lock:
            self.network.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _calibrate(self, *arguments: Any, **options: Any) -> Calibration:
        calibrator = self.calibrator
        try:
            return calibrator.calibrate(*arguments, **options)
        finally:
            self._take_form()

    def _replace_blank_scales(self, observation: Observation, inputs: Inputs) -> None:
        self.calibrator.resume(None)  # another process may have calibrated on real data meanwhile
        if not self.calibrator.awaits(inputs):
            return self._take_form()
        notice(f"Calibrating again, on the first real observation, into {self.calibrator.path}")
        self._calibrate([observation])

    def _take_form(self) -> None:
        if self._fp8 and (found := self.calibrator.calibration):
            scales = {name: (found.activation_scales[name], found.weight_scales[name]) for name in found.in_fp8}
            self.precision.use_fp8(scales, found.fingerprints)
        else:
            self.network.restart(Form(folded=self._fold))

    def _act(self, inputs: Inputs) -> np.ndarray:
        normalised = self.network.infer(inputs.pixels, inputs.tokens, inputs.noise)
        relative = list(self.robot.relative)
        with np.errstate(all="ignore"):
            actions = self._scaling.restore(normalised[:, : self.robot.actions])
            actions[:, relative] += inputs.state[relative]
            actions = self.robot.from_model(actions).astype(np.float32)
        if not np.isfinite(actions).all():
            raise UserError("the model gave actions that are not finite; check its file, and prefer BF16 to F16.")
        return actions
