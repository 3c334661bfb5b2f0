"""Turning the FP8 windows on for a server."""

from math import prod
from pathlib import Path

from ggml_flashrt.calibration import store
from ggml_flashrt.calibration.calibrator import SEQUENCE_LENGTH, Calibrator
from ggml_flashrt.calibration.report import warn_of_shortfalls
from ggml_flashrt.calibration.scales import Calibration
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.models.inspect import Model


def require_calibration(path: Path, model: Model, command: str = "calibrate") -> Calibration:
    calibration = store.read(path)
    if calibration is None:
        raise UserError(f"{path} is missing, damaged or of another version; run `ggml-flashrt {command}` again.")
    if calibration.key.checkpoint_hash != store.checkpoint_hash(model):
        raise UserError(f"{path} is a calibration for another model; run `ggml-flashrt {command} -m {model.files[0]}`.")
    return calibration


def calibration_for_ubatch(request: BuildRequest, model: Model, ubatch: int) -> Path:
    """The model's calibration of that length, made from the built-in prompt if there is no whole one."""
    checkpoint = store.checkpoint_hash(model)
    path = store.cache_file(None, checkpoint, ubatch)
    if store.read(path) is None:
        if other := store.newest_for(checkpoint):
            notice(f"{other} is not for a ubatch of {ubatch}. To use it anyway, name it in --fp8-calibration.")
        notice(
            "Calibrating on the built-in prompt. For scales from your own text, "
            f"run `ggml-flashrt calibrate --sequence-length {ubatch}`."
        )
        Calibrator(model.files[0], ubatch, request=request).calibrate()
    return path


def fp8_switches(
    request: BuildRequest, builds: Builds, model: Model, path: Path | None, ubatch: int = SEQUENCE_LENGTH
) -> dict[str, str]:
    """With no `path`, it takes the calibration for `ubatch`."""
    if not builds.on_hopper:
        raise UserError("the FP8 windows need a Hopper GPU, such as an H100; leave --fp8 out.")
    path = path or calibration_for_ubatch(request, model, ubatch)
    calibration = require_calibration(path, model)
    in_fp8 = set(calibration.in_fp8)
    copied = sum(prod(tensor.shape) for tensor in model.tensors if tensor.name in in_fp8)
    notice(
        f"FP8 prefill by {path}: {calibration.fp8_share:.0%} of the blocks' GEMM work, "
        f"from copies of weights that take {copied / 2**20:,.0f} MiB more GPU memory."
    )
    warn_of_shortfalls(calibration)
    return {"FRT_FP8": str(path.absolute())}
