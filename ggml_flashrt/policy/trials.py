"""Running a policy on a set of observations, each build in a process of its own."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.inputs import Inputs, Observation, Preparer
from ggml_flashrt.policy.observations import fixed_noise, synthetic_observation
from ggml_flashrt.policy.robots import Robot, fit_robot
from ggml_flashrt.policy.runtime import Policy
from ggml_flashrt.policy.timing import Schedule
from ggml_flashrt.policy.wire import read_messages

WARM_UPS = 2  # a GPU captures its graph at the second inference, and replays it from the third


@dataclass(frozen=True)
class Outcome:
    normalised: np.ndarray  # [observations, chunk, the robot's dimensions]
    actions: np.ndarray  # the same, as the robot gets them
    milliseconds: list[float]
    fired: dict[str, int]


@dataclass(frozen=True)
class Trial:
    """The observations and the noise are the same on every machine."""

    file: PolicyFile
    count: int
    robot_name: str | None = None
    cameras: tuple[str, ...] = ()
    chunk: int | None = None
    recorded: Path | None = None  # a file of observations, in place of synthetic ones
    threads: int | None = None
    tokens: int | None = None  # prompts are cut there, and synthetic ones are made that long
    skipped: int = 0  # observations before the first
    fold: bool = False
    fp8: Path | None = None  # a calibration

    @cached_property
    def robot(self) -> Robot:
        return fit_robot(self.file, self.robot_name, self.cameras)

    @cached_property
    def cases(self) -> list[tuple[Observation, np.ndarray]]:
        seeds = range(self.skipped, self.skipped + self.count)
        if self.recorded:
            observations = list(islice(read_messages(self.recorded), seeds.start, seeds.stop))
            if not observations:
                raise UserError(f"{self.recorded} has no observation after the first {self.skipped}; lower --count.")
        else:
            observations = [synthetic_observation(self.file, self.robot, seed, self.tokens or 0) for seed in seeds]
        shape = (self.chunk or self.file.sizes.chunk, self.file.sizes.action_width)
        return [(observation, fixed_noise(shape, seed)) for seed, observation in enumerate(observations, self.skipped)]

    @cached_property
    def inputs(self) -> list[Inputs]:
        preparer = Preparer(self.file.cut_at(self.tokens), self.robot, self.chunk or self.file.sizes.chunk)
        return [preparer.prepare(*case) for case in self.cases]

    def run(self, rig: Rig, build: Path, schedule: Schedule | None = None) -> Outcome:
        done = call_in_process(rig, build, partial(self._run_here, schedule, self.inputs), STATS_ON)
        return replace(done.result, fired=fire_counts(done.log))

    def calibrate(self, rig: Rig, folder: Path) -> Path:
        """On these observations. Returns the file."""
        return call_in_process(rig, rig.builds.flashrt, partial(self._calibrate_here, folder), {}).result

    def _open(self, build: Path, **options: Any) -> Policy:
        options |= {"cameras": self.cameras, "chunk": self.chunk, "threads": self.threads, "max_tokens": self.tokens}
        return Policy(self.file.path, self.robot_name, build=build, fold=self.fold, fp8=self.fp8 or False, **options)

    def _calibrate_here(self, folder: Path, build: Path) -> Path:
        with self._open(build, folder=folder) as policy:
            policy.calibrate([observation for observation, _noise in self.cases], max_samples=self.count)
            return policy.calibrator.path

    def _run_here(self, schedule: Schedule | None, inputs: list[Inputs], build: Path) -> Outcome:
        with self._open(build) as policy:
            for _ in range(WARM_UPS):
                policy.infer(*self.cases[0])
            actions = np.stack([policy.infer(*case)["actions"] for case in self.cases])
            normalised = np.stack([policy.network.infer(it.pixels, it.tokens, it.noise) for it in inputs])
            milliseconds = schedule.time(lambda case: policy.infer(*case), self.cases) if schedule else []
        return Outcome(normalised[..., : self.robot.actions], actions, milliseconds, {})
