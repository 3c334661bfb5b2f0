"""Running a policy on a set of observations, each build in a process of its own."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.inputs import Inputs, Observation, Preparer
from ggml_flashrt.policy.robots import Robot, fit_robot
from ggml_flashrt.policy.runtime import Policy
from ggml_flashrt.policy.synth import random_bytes
from ggml_flashrt.policy.timing import Schedule
from ggml_flashrt.policy.wire import read_messages

TASKS = ("pick up the red cup", "open the drawer and put the blue bowl in it", "close it", "put the plate down")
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

    @cached_property
    def robot(self) -> Robot:
        return fit_robot(self.file, self.robot_name, self.cameras)

    @cached_property
    def cases(self) -> list[tuple[Observation, np.ndarray]]:
        if self.recorded:
            observations = list(islice(read_messages(self.recorded), self.count))
        else:
            observations = [synthetic_observation(self.file, self.robot, seed) for seed in range(self.count)]
        shape = (self.chunk or self.file.sizes.chunk, self.file.sizes.action_width)
        return [(observation, _noise(shape, seed)) for seed, observation in enumerate(observations)]

    @cached_property
    def inputs(self) -> list[Inputs]:
        preparer = Preparer(self.file, self.robot, self.chunk or self.file.sizes.chunk)
        return [preparer.prepare(*case) for case in self.cases]

    def run(self, rig: Rig, build: Path, schedule: Schedule | None = None) -> Outcome:
        done = call_in_process(rig, build, partial(self._run_here, schedule, self.inputs), STATS_ON)
        return replace(done.result, fired=fire_counts(done.log))

    def _run_here(self, schedule: Schedule | None, inputs: list[Inputs], build: Path) -> Outcome:
        options: dict[str, Any] = {"cameras": self.cameras, "chunk": self.chunk, "threads": self.threads}
        with Policy(self.file.path, self.robot_name, build=build, **options) as policy:
            for _ in range(WARM_UPS):
                policy.infer(*self.cases[0])
            actions = np.stack([policy.infer(*case)["actions"] for case in self.cases])
            normalised = np.stack([policy.network.infer(it.pixels, it.tokens, it.noise) for it in inputs])
            milliseconds = schedule.time(lambda case: policy.infer(*case), self.cases) if schedule else []
        return Outcome(normalised[..., : self.robot.actions], actions, milliseconds, {})


def synthetic_observation(file: PolicyFile, robot: Robot, seed: int) -> dict[str, Any]:
    """Random pixels, a state within the statistics' range, and one of a few prompts."""
    side = file.sizes.side
    observation: dict[str, Any] = {"prompt": TASKS[seed % len(TASKS)]}
    for view, key in enumerate(robot.cameras):
        observation[key] = random_bytes(side * side * 3, 1, seed, view).reshape(side, side, 3)
    scaling = file.processing.state.first(robot.state_size)
    state = scaling.restore((random_bytes(robot.state_size, 2, seed) + 0.5) / 128 - 1)
    return observation | dict(zip(robot.state, np.split(state, np.cumsum(list(robot.state.values()))), strict=False))


def _noise(shape: tuple[int, int], seed: int) -> np.ndarray:
    """A sum of twelve uniform values is nearly Gaussian, and needs no function whose last bit varies."""
    levels = random_bytes(12 * shape[0] * shape[1], 3, seed).reshape(12, *shape)
    return ((levels.sum(axis=0) - 12 * 127.5) / 256).astype(np.float32)
