"""Calibrating a policy on observations, through the cache."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from ggml_flashrt.calibration import store
from ggml_flashrt.calibration.calibrator import HELD_OUT_SAMPLES, MAX_SAMPLES, BaseCalibrator, Job
from ggml_flashrt.calibration.samples import spread
from ggml_flashrt.calibration.serving import require_calibration
from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.inputs import BadObservation, Inputs, Observation, Preparer
from ggml_flashrt.policy.observations import blank_observation, fixed_noise
from ggml_flashrt.policy.precision import Precision
from ggml_flashrt.policy.procedure import Procedure
from ggml_flashrt.policy.robots import Robot

BLANK = "blank "  # starts the data hash of samples whose images are all zeros
HELD_OUT_SEED = 1 << 16  # of the noise, past that of any sample


class PolicyCalibrator(BaseCalibrator[Observation]):
    """Prompts vary in length with the state, so a file is for the longest prefix that these cameras can have."""

    def __init__(
        self, file: PolicyFile, robot: Robot, chunk: int, preparer: Preparer, precision: Precision, folder: Path | None
    ) -> None:
        longest = len(robot.cameras) * file.sizes.tokens_per_view + file.processing.max_tokens
        super().__init__(file.model, longest, folder, awaits_input=False)
        self._file, self._robot, self._preparer, self._precision = file, robot, preparer, precision
        self._noise = partial(fixed_noise, (chunk, file.sizes.action_width))

    def resume(self, path: Path | None) -> None:
        """Take the file `path`, or else the cache's. Scales from zero images last only until a real observation."""
        self.calibration = require_calibration(path, self._model, "policy calibrate") if path else store.read(self.path)
        if self.calibration is None or self.calibration.key.checkpoint_hash != self._hash:
            self.calibration = self.calibrate()
        self._awaits_input = path is None and self.calibration.key.data_hash.startswith(BLANK)

    def awaits(self, inputs: Inputs) -> bool:
        return self._awaits_input and not _is_blank(inputs)

    def _prepare(
        self, samples: Iterable[Observation] | None, limit: int, held_out: Iterable[Observation] | None
    ) -> Job:
        source = [blank_observation(self._file, self._robot)] if samples is None else samples
        seen = self._take(source, limit, "observation", 0)
        if held_out is None:
            again = spread(seen, HELD_OUT_SAMPLES)
            unseen = [replace(inputs, noise=self._noise(seed)) for seed, inputs in enumerate(again, HELD_OUT_SEED)]
        else:
            unseen = self._take(held_out, MAX_SAMPLES, "held-out observation", HELD_OUT_SEED)
        procedure = Procedure(self._file, self._robot.actions, self._precision, seen, unseen)
        return Job(len(seen), BLANK * all(map(_is_blank, seen)) + _hash(seen), _hash(unseen), procedure.run)

    def _take(self, source: Iterable[Observation], limit: int, noun: str, seed: int) -> list[Inputs]:
        """The first `limit`. A map is one observation."""
        taken = []
        for index, observation in enumerate(islice([source] if isinstance(source, Mapping) else source, limit)):
            try:
                taken.append(self._preparer.prepare(observation, self._noise(seed + index)))
            except BadObservation as error:
                raise BadObservation(f"{noun} {index + 1}: {error.message}") from error
        if not taken:
            raise UserError(f"there are no {noun}s; give at least one.")
        return taken


def _is_blank(inputs: Inputs) -> bool:
    return bool(inputs.pixels.max() == -1)


def _hash(samples: Sequence[Inputs]) -> str:
    arrays = (array for inputs in samples for array in (inputs.pixels, inputs.tokens, inputs.noise))
    return store.json_hash([hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])
