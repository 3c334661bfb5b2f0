"""The GPUs that a server will have."""

import os

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds, Device
from ggml_flashrt.host.driver import driver_cuda, installed_gpus
from ggml_flashrt.host.mirror import fingerprint, list_files
from ggml_flashrt.serving.memory import remembered

REQUIRE_GPU = "GGML_FLASHRT_REQUIRE_GPU"


def recall_devices(builds: Builds) -> None:
    """Fill in `builds.devices`, without their free memory, since listing them starts CUDA in another process."""

    def list_devices() -> list[tuple[str, str]]:
        if not builds.devices:
            raise LookupError  # which may pass, so it is not remembered
        return [(device.backend, device.name) for device in builds.devices]

    if gpus := installed_gpus():
        key = gpus, driver_cuda(), os.environ.get("CUDA_VISIBLE_DEVICES"), fingerprint(list_files(builds.stock))
        try:
            listed = remembered("devices", key, list_devices)
        except LookupError:
            return
        vars(builds).setdefault("devices", [Device(backend, name, 0) for backend, name in listed])


def no_gpu(cause: str) -> UserError:
    return UserError(f"a GPU is required, but {cause}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or run `doctor`.")
