"""Calibrating one model, through the cache."""

from collections.abc import Iterable
from pathlib import Path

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


class Calibrator:
    """Holds a model's latest `calibration`, which is also in the file `path`.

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
        self._model = check_sound_model(Path(model))
        self._reference = None if reference is None else _check_reference(Path(reference), self._model)
        self._hash = store.checkpoint_hash(self._model)
        self._length = sequence_length
        self._request = request
        self._awaits_input = recalibrate_on_first_input
        self.path = store.cache_file(folder, self._hash, sequence_length)
        self.calibration: Calibration | None = None
        self.from_cache = False
        self.is_quantized = bool(self._model.quantized_types)

    def calibrate(
        self,
        samples: Iterable[Sample] | None = None,
        percentile: float = PERCENTILE,
        max_samples: int = MAX_SAMPLES,
        verbose: bool = False,
        recalibrate: bool = False,
        held_out: Iterable[Sample] | None = None,
    ) -> Calibration:
        """Calibrate on the first `max_samples` samples, or on a built-in prompt if `samples` is None.

        The logits are compared on `held_out`, or else on built-in text.
        `verbose` prints the spread of the samples' maxima. The cache does not hold those, so it measures anew.
        """
        if not 0 <= percentile <= 100:
            raise UserError(f"the percentile is {percentile}; give one from 0 to 100.")
        if max_samples < 1:
            raise UserError(f"max_samples is {max_samples}; give 1 or more.")
        source = stratified_samples([mixed_text()], 1, self._length) if samples is None else samples
        taken = take_samples(source, max_samples)
        if held_out is None:
            held_out = stratified_samples([mixed_text()], HELD_OUT_SAMPLES, self._length, excluded=taken)
        unseen = take_samples(held_out, MAX_SAMPLES, "held-out sample")
        key = Key(
            self._hash,
            self._length,
            store.json_hash(taken),
            len(taken),
            float(percentile) if len(taken) > 1 else None,
            store.json_hash(unseen),
            store.checkpoint_hash(self._reference) if self._reference else None,
        )
        cached = None if recalibrate or verbose else store.load(self.path, key)
        self.calibration = cached or self._measure(key, taken, unseen, verbose)
        self.from_cache = cached is not None
        self._awaits_input &= samples is None
        return self.calibration

    calibrate_with_real_data = calibrate

    def calibration_for(self, sample: Sample) -> Calibration:
        """The scales to run a real input with. With `recalibrate_on_first_input`, the first replaces the prompt."""
        if self._awaits_input:
            return self.calibrate([sample])
        return self.calibration or self.calibrate()

    @property
    def precision_spec(self) -> dict[str, spec.TensorSpec]:
        if self.calibration is None:
            raise UserError("the model has no scales yet; call calibrate first.")
        return spec.precision_spec(self.calibration, self._model)

    def _measure(self, key: Key, samples: list[Sample], held_out: list[Sample], verbose: bool) -> Calibration:
        from ggml_flashrt.calibration.procedure import calibrate_anew  # a cache hit has no time for its imports

        store.prepare(self.path)
        _warn_of_too_few_samples(key)
        calibration = calibrate_anew(self._request, self._model, self._reference, key, samples, held_out, verbose)
        store.save(self.path, calibration)
        return calibration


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
