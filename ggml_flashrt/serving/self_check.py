"""The self-check of the model that a server will load."""

from collections.abc import Mapping

from ggml_flashrt.console import notice
from ggml_flashrt.doctor.selfcheck.model_check import ModelCheck, Served
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.kv_cache import CACHE_TYPES, KvCache
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.sample import shapes_digest
from ggml_flashrt.serving.memory import file_state, remembered
from ggml_flashrt.serving.settings import Settings


def model_switches(builds: Builds, model: Model, settings: Settings, failed: Mapping[str, str]) -> dict[str, str]:
    """The variables for this outline of a model, beside those that the tiny models gave. Nothing may stop a server."""
    cache = KvCache(settings.get("--cache-type-k", "f16"), settings.get("--cache-type-v", "f16"))
    if cache.k not in CACHE_TYPES or cache.v not in CACHE_TYPES:  # which is the server's to refuse
        return {}
    switches: dict[str, str] = {}
    try:
        check, path, files = ModelCheck(builds, failed), model.files[0], [file_state(file) for file in model.files]
        try:
            check.run(Served(path, remembered("shapes", files, lambda: shapes_digest(check_model(path))), cache))
        finally:
            switches = check.switches()
    except Exception as error:
        notice(f"The self-check of this model could not run to its end, and runs again at the next start: {error}")
    return switches
