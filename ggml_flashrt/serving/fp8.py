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

    def __init__(self, model: Path | None, calibration: Path | None, first_prompt: bool = False) -> None:
        from ggml_flashrt.calibration.serving import require_calibration

        if model is None:
            raise UserError("FP8 scales belong to one model on this machine; add -m MODEL.gguf, or leave --fp8 out.")
        if calibration and first_prompt:
            raise UserError("--fp8-first-prompt makes its own scales; leave it or --fp8-calibration out.")
        self._model = check_model(model)
        self._calibration = calibration
        self._first_prompt = first_prompt
        if calibration:
            require_calibration(calibration, self._model)

    def switches(self, request: BuildRequest, builds: Builds, settings: Settings) -> dict[str, str]:
        from ggml_flashrt.calibration.first_prompt import hook_switches
        from ggml_flashrt.calibration.serving import fp8_switches

        ubatch = served_ubatch(self._model, builds.on_hopper, settings)
        switches = fp8_switches(request, builds, self._model, self._calibration, ubatch)
        if self._first_prompt:
            switches |= hook_switches(builds, self._model.files[0], Path(switches["FRT_FP8"]), ubatch)
        return switches
