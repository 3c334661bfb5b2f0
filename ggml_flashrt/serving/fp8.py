"""A request for the FP8 windows."""

from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.serving.defaults import served_ubatch
from ggml_flashrt.serving.settings import Settings


class Fp8:
    """Its input is checked at once, before any build. Only it imports the calibrator, which would slow every start."""

    def __init__(self, model: Path | None, calibration: Path | None) -> None:
        from ggml_flashrt.calibration.serving import require_calibration

        if model is None:
            raise UserError("FP8 scales belong to one model on this machine; add -m MODEL.gguf, or leave --fp8 out.")
        self._model = check_model(model)
        self._calibration = calibration
        if calibration:
            require_calibration(calibration, self._model)

    def switches(self, request: BuildRequest, builds: Builds, settings: Settings) -> dict[str, str]:
        from ggml_flashrt.calibration.serving import fp8_switches

        ubatch = served_ubatch(self._model, builds.on_hopper, settings)
        return fp8_switches(request, builds, self._model, self._calibration, ubatch)
