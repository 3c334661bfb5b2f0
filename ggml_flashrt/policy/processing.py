"""What a checkpoint says about its inputs and outputs."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

STATE_FORMS = ("plain", "padded", "none")


@dataclass(frozen=True)
class Scaling:
    """A normalised value is (value - offset) / divisor + shift."""

    offset: list[float]
    divisor: list[float]
    shift: float = 0.0

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls([0.0] * size, [1.0] * size)

    @classmethod
    def of_range(cls, low: np.ndarray, span: np.ndarray) -> Self:
        """Maps the range to [-1, 1]."""
        return cls(low.tolist(), (span / 2).tolist(), -1.0)

    def __len__(self) -> int:
        return len(self.offset)

    def first(self, size: int) -> Self:
        return replace(self, offset=self.offset[:size], divisor=self.divisor[:size])

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return (values - np.array(self.offset, values.dtype)) / np.array(self.divisor, values.dtype) + self.shift

    def restore(self, values: np.ndarray) -> np.ndarray:
        return (values - self.shift) * np.array(self.divisor) + np.array(self.offset)


@dataclass(frozen=True)
class Processing:
    origin: str  # lerobot or openpi, which resize and round differently
    cameras: list[str]  # their keys, in the model's order
    state: Scaling
    actions: Scaling
    state_form: str = "plain"  # in the prompt; one of STATE_FORMS
    state_key: str = "observation.state"
    max_tokens: int = 200
    relative: list[int] = field(default_factory=list)  # the action dimensions to which the state is added
