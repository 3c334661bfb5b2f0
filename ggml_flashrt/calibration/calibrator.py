"""Calibrating one model, through the cache."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ggml_flashrt.calibration import spec, store
from ggml_flashrt.calibration.measure import input_maxima, weight_amax
from ggml_flashrt.calibration.samples import Sample, stratified_samples, take_samples
from ggml_flashrt.calibration.scales import Calibration, Key, reduce_maxima, samples_to_drop_one, scale_of
from ggml_flashrt.checks.text import mixed_text
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import check_model

SEQUENCE_LENGTH = 512
PERCENTILE = 99.9


class Calibrator:
    """Holds a model's latest `calibration`, which is also in the file `path`."""

    def __init__(
        self,
        model: Path | str,
        sequence_length: int = SEQUENCE_LENGTH,
        folder: Path | None = None,
        request: BuildRequest | None = None,
        recalibrate_on_first_input: bool = False,
    ) -> None:
        if sequence_length < 1:
            raise UserError(f"the sequence length is {sequence_length}; give 1 or more.")
        self._model = check_model(Path(model))
        self._hash = store.checkpoint_hash(self._model)
        self._length = sequence_length
        self._request = request
        self._awaits_input = recalibrate_on_first_input
        self._weight_scales: dict[str, float] = {}
        self.path = store.cache_file(folder, self._hash, sequence_length)
        self.calibration: Calibration | None = None
        self.from_cache = False

    def calibrate(
        self,
        samples: Iterable[Sample] | None = None,
        percentile: float = PERCENTILE,
        max_samples: int = 256,
        verbose: bool = False,
        recalibrate: bool = False,
    ) -> Calibration:
        """Calibrate on the first `max_samples` samples, or on a built-in prompt if `samples` is None.

        `verbose` prints the spread of the samples' maxima. The cache does not hold those, so it measures anew.
        """
        if not 0 <= percentile <= 100:
            raise UserError(f"the percentile is {percentile}; give one from 0 to 100.")
        if max_samples < 1:
            raise UserError(f"max_samples is {max_samples}; give 1 or more.")
        source = stratified_samples([mixed_text()], 1, self._length) if samples is None else samples
        taken = take_samples(source, max_samples)
        count = len(taken)
        key = Key(self._hash, self._length, store.json_hash(taken), count, float(percentile) if count > 1 else None)
        cached = None if recalibrate or verbose else store.load(self.path, key)
        self.calibration = cached or self._measure(key, taken, percentile, verbose)
        self.from_cache = cached is not None
        self._awaits_input &= samples is None
        if count > 1 and percentile < 100 and count < (needed := samples_to_drop_one(percentile)):
            notice(
                f"Warning: percentile {percentile:g} needs {needed:,} samples to drop the largest, and has {count}; "
                "an outlier still moves the scales."
            )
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
        return spec.precision_spec(self.calibration)

    def _measure(self, key: Key, samples: Sequence[Sample], percentile: float, verbose: bool) -> Calibration:
        store.prepare(self.path)
        builds = ensure_builds(self._request)
        maxima = input_maxima(builds, self._model, samples, self._length)
        if verbose:
            notice(spec.format_spread(maxima, percentile))
        probe = Probe(builds.probe)
        for tensor in self._model.tensors:
            if tensor.name in maxima and tensor.name not in self._weight_scales:
                self._weight_scales[tensor.name] = scale_of(weight_amax(probe, tensor))
        calibration = Calibration(
            key,
            {name: scale_of(reduce_maxima(values, percentile)) for name, values in maxima.items()},
            {name: self._weight_scales[name] for name in maxima},
        )
        store.save(self.path, calibration)
        return calibration
