"""Where a robot's observation keeps its cameras and its state, and what its actions mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.file import PolicyFile


@dataclass(frozen=True)
class Robot:
    cameras: tuple[str, ...]  # "images/cam_high" also finds `cam_high` in the map `images`
    state: dict[str, int]  # the key and the size of each part
    actions: int
    relative: tuple[int, ...] = ()  # the action dimensions to which the state is added

    @property
    def state_size(self) -> int:
        return sum(self.state.values())

    def state_parts(self, state: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.state, np.split(state, np.cumsum(list(self.state.values()))), strict=False))

    def to_model(self, state: np.ndarray) -> np.ndarray:
        return state

    def from_model(self, actions: np.ndarray) -> np.ndarray:
        return actions


class _OpenpiAloha(Robot):
    """openpi trains with some joints reversed, and with the angle of each gripper's servo in place of its opening."""

    SIGNS = np.array([1, -1, -1, 1, 1, 1, 1] * 2)
    GRIPPERS = (6, 13)
    OPENING = (0.01844, 0.058)  # in metres, closed and open
    ARM, HORN = 0.036, 0.022  # the linkage
    ANGLE = (0.5476, 1.6296)  # in radians, closed and open
    COMMAND = (-0.6213, 1.491)  # the angles that the robot's commands 0 and 1 stand for

    def to_model(self, state: np.ndarray) -> np.ndarray:
        state = state * self.SIGNS
        opening = self.OPENING[0] + state[..., self.GRIPPERS] * np.ptp(self.OPENING)
        angle = np.arcsin(((self.HORN**2 + opening**2 - self.ARM**2) / (2 * self.HORN * opening)).clip(-1, 1))
        state[..., self.GRIPPERS] = (angle - self.ANGLE[0]) / np.ptp(self.ANGLE)
        return state

    def from_model(self, actions: np.ndarray) -> np.ndarray:
        actions = actions * self.SIGNS
        angle = actions[..., self.GRIPPERS] + self.ANGLE[0]
        actions[..., self.GRIPPERS] = (angle - self.COMMAND[0]) / np.ptp(self.COMMAND)
        return actions


ROBOTS = {
    "libero": Robot(("observation/image", "observation/wrist_image"), {"observation/state": 8}, 7),
    "droid": Robot(
        ("observation/exterior_image_1_left", "observation/wrist_image_left"),
        {"observation/joint_position": 7, "observation/gripper_position": 1},
        8,
    ),
    "aloha": Robot(("images/cam_high", "images/cam_left_wrist", "images/cam_right_wrist"), {"state": 14}, 14),
}


def fit_robot(file: PolicyFile, name: str | None, cameras: Sequence[str] = ()) -> Robot:
    """The robot `name`, or without one the checkpoint's own keys. `cameras` replaces either's."""
    if name is None:
        robot = _own_keys(file)
    elif name in ROBOTS:
        robot = _fit_known(file, name)
    else:
        raise UserError(f"the robot {name!r} is unknown; use one of {', '.join(ROBOTS)}.")
    robot = replace(robot, cameras=tuple(cameras) or robot.cameras)
    if len(robot.cameras) > len(known := file.processing.cameras):
        raise UserError(
            f"{file.path} takes {len(known)} cameras, not {len(robot.cameras)}; "
            f"name with --camera the keys that stand for {', '.join(known)}."
        )
    return robot


def _own_keys(file: PolicyFile) -> Robot:
    processing = file.processing
    state = {processing.state_key: len(processing.state)}
    return Robot(tuple(processing.cameras), state, len(processing.actions), tuple(processing.relative))


def _fit_known(file: PolicyFile, name: str) -> Robot:
    robot, processing = ROBOTS[name], file.processing
    for part, found, size in (
        ("state", processing.state, robot.state_size),
        ("action", processing.actions, robot.actions),
    ):
        if len(found) not in (size, max(size, file.sizes.action_width)):  # statistics may be padded
            raise UserError(
                f"{file.path} has statistics for {len(found)} {part} values, but {name} has {size}; "
                "use a checkpoint that was trained for this robot, or leave out --robot."
            )
    if name == "aloha" and processing.origin == "openpi":
        joints = tuple(index for index in range(robot.actions) if index not in _OpenpiAloha.GRIPPERS)
        return _OpenpiAloha(robot.cameras, robot.state, robot.actions, joints)
    # Where the checkpoint knows the robot's cameras by name, its order holds.
    by_name = {key.rpartition("/")[2]: key for key in robot.cameras}
    named = tuple(by_name[short] for key in processing.cameras if (short := key.rpartition(".")[2]) in by_name)
    relative = tuple(index for index in processing.relative if index < robot.actions)
    return replace(robot, cameras=named if len(named) == len(by_name) else robot.cameras, relative=relative)
