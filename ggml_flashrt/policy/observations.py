"""Made-up observations and noise, which are the same on every machine."""

from typing import Any

import numpy as np

from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.robots import Robot
from ggml_flashrt.policy.synth import random_bytes

TASKS = ("pick up the red cup", "open the drawer and put the blue bowl in it", "close it", "put the plate down")


def synthetic_observation(file: PolicyFile, robot: Robot, seed: int, words: int = 0) -> dict[str, Any]:
    """Random pixels, a state within the statistics' range, and one of a few prompts, repeated to at least `words`."""
    side, task = file.sizes.side, TASKS[seed % len(TASKS)]
    observation: dict[str, Any] = {"prompt": " ".join([task] * (1 + words // len(task.split())))}
    for view, key in enumerate(robot.cameras):
        observation[key] = random_bytes(side * side * 3, 1, seed, view).reshape(side, side, 3)
    scaling = file.processing.state.first(robot.state_size)
    return observation | robot.state_parts(scaling.restore((random_bytes(robot.state_size, 2, seed) + 0.5) / 128 - 1))


def blank_observation(file: PolicyFile, robot: Robot, prompt: str = TASKS[0]) -> dict[str, Any]:
    """Zero images, and the middle of the state's range."""
    images = dict.fromkeys(robot.cameras, np.zeros((file.sizes.side, file.sizes.side, 3), np.uint8))
    state = file.processing.state.first(robot.state_size).restore(np.zeros(robot.state_size))
    return {"prompt": prompt, **images, **robot.state_parts(state)}


def fixed_noise(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A sum of twelve uniform values is nearly Gaussian, and needs no function whose last bit varies."""
    levels = random_bytes(12 * shape[0] * shape[1], 3, seed).reshape(12, *shape)
    return ((levels.sum(axis=0) - 12 * 127.5) / 256).astype(np.float32)
