"""Calibrating one model, through the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from gguf import Keys

from ggml_flashrt.calibration import spec, store
from ggml_flashrt.calibration.samples import Sample, stratified_samples, take_samples
from ggml_flashrt.calibration.scales import Calibration, Key, percentile_to_drop_one, samples_to_drop_one
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.text import mixed_text

SEQUENCE_LENGTH = 512
PERCENTILE = 99.9
MAX_SAMPLES = 256
HELD_OUT_SAMPLES = 4

Item = TypeVar("Item")


@dataclass(frozen=True)
class Job:
    """What the cache knows a request by, and how to carry it out at a miss."""

    samples: int
    data_hash: str
    held_out_hash: str
    run: Callable[[Key, bool, float | None], Calibration]  # of the key, `verbose` and `keep`
    reference_hash: str | None = None


class BaseCalibrator(ABC, Generic[Item]):
    """Holds a model's latest `calibration`, which is also in the file `path`. An `Item` is one sample."""

    def __init__(self, model: Model, sequence_length: int, folder: Path | None, awaits_input: bool) -> None:
        self._model = model
        self._hash = store.checkpoint_hash(model)
        self._length = sequence_length
        self._awaits_input = awaits_input
        self.path = store.cache_file(folder, self._hash, sequence_length)
        self.calibration: Calibration | None = None
        self.from_cache = False

    def calibrate(
        self,
        samples: Iterable[Item] | None = None,
        percentile: float = PERCENTILE,
        max_samples: int = MAX_SAMPLES,
        verbose: bool = False,
        recalibrate: bool = False,
        held_out: Iterable[Item] | None = None,
        keep: float | None = None,
    ) -> Calibration:
        """Calibrate on the first `max_samples` samples, or on a built-in one if `samples` is None.

        The outputs with and without FP8 are compared on `held_out`.
        `verbose` prints the spread of the samples' maxima. The cache does not hold those, so it measures anew.
        `keep` is the share of the work to keep in 16 bits, from 0 to 1, in place of the share that the cosine needs.
        """
        if not 0 <= percentile <= 100:
            raise UserError(f"the percentile is {percentile}; give one from 0 to 100.")
        if max_samples < 1:
            raise UserError(f"max_samples is {max_samples}; give 1 or more.")
        if keep is not None and not 0 <= keep <= 1:
            raise UserError(f"the share to keep is {keep}; give one from 0 to 1.")
        job = self._prepare(samples, max_samples, held_out)
        data_hash = job.data_hash if keep is None else f"{job.data_hash} keep {keep:g}"
        share = float(percentile) if job.samples > 1 else None
        key = Key(self._hash, self._length, data_hash, job.samples, share, job.held_out_hash, job.reference_hash)
        cached = calibration = None if recalibrate or verbose else store.load(self.path, key)
        if calibration is None:
            store.prepare(self.path)
            _warn_of_too_few_samples(key)
            calibration = job.run(key, verbose, keep)
            store.save(self.path, calibration)
        self.calibration, self.from_cache = calibration, cached is not None
        self._awaits_input &= samples is None
        return calibration

    calibrate_with_real_data = calibrate

    def calibration_for(self, sample: Item) -> Calibration:
        """The scales to run a real input with. If one is awaited, the first replaces the built-in sample."""
        if self._awaits_input:
            return self.calibrate([sample])
        return self.calibration or self.calibrate()

    @property
    def precision_spec(self) -> dict[str, spec.TensorSpec]:
        if self.calibration is None:
            raise UserError("the model has no scales yet; call calibrate first.")
        return spec.precision_spec(self.calibration, self._model)

    @abstractmethod
    def _prepare(self, samples: Iterable[Item] | None, limit: int, held_out: Iterable[Item] | None) -> Job:
        """Check the samples, and run nothing yet."""


class Calibrator(BaseCalibrator[Sample]):
    """Of a language model. Without `held_out`, the logits are compared on built-in text.

    `reference` is the 16-bit original of a quantized model, to compare the logits with as well.
    """

    def __init__(
        self,
        model: Path | str,
        sequence_length: int = SEQUENCE_LENGTH,
        folder: Path | None = None,
        request: BuildRequest | None = None,
        recalibrate_on_first_input: bool = False,
        reference: Path | str | None = None,
    ) -> None:
        if sequence_length < 1:
            raise UserError(f"the sequence length is {sequence_length}; give 1 or more.")
        super().__init__(check_sound_model(Path(model)), sequence_length, folder, recalibrate_on_first_input)
        self._reference = None if reference is None else _check_reference(Path(reference), self._model)
        self._request = request
        self.is_quantized = bool(self._model.quantized_types)

    def _prepare(self, samples: Iterable[Sample] | None, limit: int, held_out: Iterable[Sample] | None) -> Job:
        taken = take_samples(built_in_samples(self._length) if samples is None else samples, limit)
        if held_out is None:
            held_out = stratified_samples([mixed_text()], HELD_OUT_SAMPLES, self._length, excluded=taken)
        unseen = take_samples(held_out, MAX_SAMPLES, "held-out sample")

        def run(key: Key, verbose: bool, keep: float | None) -> Calibration:
            from ggml_flashrt.calibration.procedure import calibrate_anew  # a cache hit has no time for its imports

            return calibrate_anew(self._request, self._model, self._reference, key, taken, unseen, verbose, keep)

        reference_hash = store.checkpoint_hash(self._reference) if self._reference else None
        return Job(len(taken), store.json_hash(taken), store.json_hash(unseen), run, reference_hash)


def built_in_samples(sequence_length: int) -> list[str]:
    return stratified_samples([mixed_text()], 1, sequence_length)


def _check_reference(path: Path, model: Model) -> Model:
    reference = check_sound_model(path)
    reference.require_unquantized()
    if reference.metadata.get(Keys.Tokenizer.LIST) != model.metadata.get(Keys.Tokenizer.LIST):
        raise UserError(f"{path} has another vocabulary than the model; give the model's 16-bit original.")
    return reference


def _warn_of_too_few_samples(key: Key) -> None:
    if key.percentile is None or key.percentile == 100 or key.samples >= samples_to_drop_one(key.percentile):
        return
    notice(
        f"Warning: percentile {key.percentile:g} drops an outlier only from {samples_to_drop_one(key.percentile):,} "
        f"samples on, so the largest of these {key.samples} still moves each scale. Give percentile 100 to cover it "
        f"in full, or {percentile_to_drop_one(key.samples)} to drop it and let more values saturate."
    )
