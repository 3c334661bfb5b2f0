"""Checking an observation, and turning it into the model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.images import prepare_image
from ggml_flashrt.policy.robots import Robot
from ggml_flashrt.policy.tokenizer import Tokenizer

Observation = Mapping[str, Any]

MOST_IMAGE_SIDE = 4096
MOST_PROMPT_CHARACTERS = 10_000
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class BadObservation(UserError):
    """The policy is unharmed, and takes the next one."""


@dataclass(frozen=True)
class Inputs:
    pixels: np.ndarray
    tokens: np.ndarray
    noise: np.ndarray
    state: np.ndarray  # in the model's units, not normalised


class Preparer:
    def __init__(self, file: PolicyFile, robot: Robot, chunk: int) -> None:
        self._sizes, self._processing, self._robot = file.sizes, file.processing, robot
        self._state = file.processing.state.first(robot.state_size)
        self._noise_shape = (chunk, file.sizes.action_width)
        self._pixels = np.empty((len(robot.cameras), 3, file.sizes.side, file.sizes.side), np.float32)
        self._random = np.random.default_rng()
        try:
            self._tokenizer = Tokenizer(file.tokenizer)
        except ValueError as error:
            raise UserError(f"{file.path} has a damaged tokenizer; convert the checkpoint again.") from error

    def prepare(self, observation: Observation, noise: Any = None, reuse: bool = False) -> Inputs:
        """With `reuse`, the pixels last until the next such call. Fresh pages for them cost more than all the rest."""
        if not isinstance(observation, Mapping):
            raise BadObservation(f"the observation is a {type(observation).__name__}; send a map.")
        images = [_image(key, _find(observation, key)) for key in self._robot.cameras]
        parts = [_shaped(key, _find(observation, key), (size,)) for key, size in self._robot.state.items()]
        precision = np.float64 if self._processing.origin == "openpi" else np.float32
        state = self._robot.to_model(np.concatenate(parts).astype(precision))
        tokens = self._tokenize(_task(observation), state)
        if noise is None:
            noise = self._random.standard_normal(self._noise_shape)
        pixels = self._pixels if reuse else np.empty_like(self._pixels)
        for image, view in zip(images, pixels, strict=True):
            prepare_image(image, self._sizes.side, self._processing.origin, view)
        return Inputs(
            pixels,
            np.array(tokens, np.int32),
            np.ascontiguousarray(_shaped("noise", noise, self._noise_shape), np.float32),
            state,
        )

    def _tokenize(self, task: str, state: np.ndarray) -> list[int]:
        task = task.strip().replace("_", " ").replace("\n", " ")
        encode, form = self._tokenizer.encode, self._processing.state_form
        if form == "none":
            tokens = encode(task) + encode("\n")
        else:
            padding = self._sizes.action_width - len(state) if form == "padded" else 0
            bins = np.digitize(np.pad(self._state.normalise(state), (0, padding)), _BIN_EDGES) - 1
            tokens = encode(f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: ")
        return [self._tokenizer.bos, *tokens][: self._processing.max_tokens]


def _find(observation: Observation, key: str) -> Any:
    if key in observation:
        return observation[key]
    outer, _, inner = key.partition("/")
    if isinstance(nested := observation.get(outer), Mapping) and inner in nested:
        return nested[inner]
    raise BadObservation(f"the observation lacks {key!r}; send it, or check which robot the policy is set for.")


def _numbers(key: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise BadObservation(f"{key!r} has rows of unequal length; send an array.") from error
    if array.dtype.kind not in "iuf":
        raise BadObservation(f"{key!r} has the dtype {array.dtype}; send numbers.")
    if array.dtype.kind == "f" and not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise BadObservation(f"{key!r} holds a NaN or an infinity; send finite numbers.")
    return array


def _shaped(key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.atleast_1d(_numbers(key, value))
    if array.shape != shape:
        raise BadObservation(f"{key!r} has the shape {array.shape}; send the shape {shape}.")
    return array


def _image(key: str, value: Any) -> np.ndarray:
    image = _numbers(key, value)
    if image.ndim != 3 or 3 not in image.shape[::2] or not image.size or max(image.shape) > MOST_IMAGE_SIDE:
        fix = f"send (height, width, 3) or (3, height, width), with sides of at most {MOST_IMAGE_SIDE}"
        raise BadObservation(f"{key!r} has the shape {image.shape}; {fix}.")
    if image.dtype != np.uint8 and (image.dtype.kind != "f" or image.min() < 0 or image.max() > 1):
        found = f"{image.dtype} values from {image.min():g} to {image.max():g}"
        raise BadObservation(f"{key!r} has {found}; send uint8, or floats from 0 to 1.")
    return image.transpose(1, 2, 0) if image.shape[0] == 3 else image


def _task(observation: Observation) -> str:
    """openpi's key is `prompt`, and lerobot's is `task`."""
    task = _find(observation, "task" if "task" in observation and "prompt" not in observation else "prompt")
    if isinstance(task, np.ndarray) and task.size == 1:
        task = task.item()
    if not isinstance(task, str | bytes):
        raise BadObservation(f"the prompt is of type {type(task).__name__}; send text.")
    if len(task) > MOST_PROMPT_CHARACTERS:
        raise BadObservation(f"the prompt has {len(task):,} characters; send at most {MOST_PROMPT_CHARACTERS:,}.")
    try:
        return (task if isinstance(task, bytes) else task.encode()).decode()
    except UnicodeError as error:
        raise BadObservation("the prompt is not valid Unicode; send UTF-8 text.") from error
