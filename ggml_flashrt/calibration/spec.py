"""What a calibration says about each tensor, as data and as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from tabulate import tabulate

from ggml_flashrt.calibration.scales import Calibration, reduce_maxima
from ggml_flashrt.models.inspect import Model

FP8_TYPE = "F8_E4M3"


@dataclass(frozen=True)
class TensorSpec:
    type: str
    scale: float
    method: str  # single_frame or percentile
    samples: int
    percentile: float | None


def precision_spec(calibration: Calibration, model: Model) -> dict[str, TensorSpec]:
    """Each weight under its name, and its input under `NAME:input`. A weight is measured once, on no sample.

    A product that does not run in FP8 has the types that it has in the host's graph.
    """
    key = calibration.key
    method = "single_frame" if key.percentile is None else "percentile"
    stored_types = {tensor.name: tensor.type for tensor in model.tensors}
    in_fp8 = set(calibration.in_fp8)
    spec = {}
    for name, scale in calibration.activation_scales.items():
        weight_type, input_type = (FP8_TYPE, FP8_TYPE) if name in in_fp8 else (stored_types[name], "F32")
        spec[name] = TensorSpec(weight_type, calibration.weight_scales[name], "single_frame", 0, None)
        spec[f"{name}:input"] = TensorSpec(input_type, scale, method, key.samples, key.percentile)
    return spec


def format_spec(spec: Mapping[str, TensorSpec]) -> str:
    rows = [(name, *astuple(tensor)) for name, tensor in spec.items()]
    return tabulate(rows, ("tensor", "type", "scale", "method", "samples", "percentile"), "pipe")


def format_spread(maxima: Mapping[str, Sequence[float]], percentile: float) -> str:
    rows = [
        (name, min(values), np.median(values), max(values), reduce_maxima(values, percentile))
        for name, values in maxima.items()
    ]
    return tabulate(rows, ("input of", "least amax", "median", "largest", "chosen"), "pipe", floatfmt=".4g")
