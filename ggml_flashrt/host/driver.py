"""The machine's GPUs, as the NVIDIA driver describes them. This needs no build."""

import ctypes
from dataclasses import dataclass

# CUdevice_attribute
SM_COUNT = 16
MEMORY_CLOCK_KHZ = 36
MEMORY_BUS_BITS = 37
CAPABILITY_MAJOR = 75
CAPABILITY_MINOR = 76
MOST_SHARED_BYTES = 97
NVML_VERSION_BYTES = 80


@dataclass(frozen=True)
class Gpu:
    arch: str  # "90" for sm_90
    peak_bandwidth: float  # bytes a second
    sm_count: int
    shared_bytes: int  # the most that one block may ask for


def installed_gpus(library: str = "libcuda.so.1") -> list[Gpu]:
    """The GPUs that CUDA programs see here; none where there is no working driver."""
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    return [_describe(driver, ordinal) for ordinal in range(count.value)]


def driver_cuda(library: str = "libcuda.so.1") -> tuple[int, int] | None:
    """The newest CUDA release that the driver knows, such as (12, 8)."""
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return None
    number = ctypes.c_int()
    return cuda_release(number.value) if driver.cuDriverGetVersion(ctypes.byref(number)) == 0 else None


def cuda_release(number: int) -> tuple[int, int]:
    return number // 1000, number % 1000 // 10


def driver_version(library: str = "libnvidia-ml.so.1") -> str | None:
    """The driver's release, such as 580.65.06, if its management library tells it."""
    try:
        nvml = ctypes.CDLL(library)
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    version = ctypes.create_string_buffer(NVML_VERSION_BYTES)
    status = nvml.nvmlSystemGetDriverVersion(version, NVML_VERSION_BYTES)
    nvml.nvmlShutdown()
    return version.value.decode() if status == 0 else None


def _describe(driver: ctypes.CDLL, ordinal: int) -> Gpu:
    device = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)

    def attribute(key: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), key, device)
        return value.value

    transfers_a_second = 2 * 1000 * attribute(MEMORY_CLOCK_KHZ)  # double data rate
    return Gpu(
        arch=f"{attribute(CAPABILITY_MAJOR)}{attribute(CAPABILITY_MINOR)}",
        peak_bandwidth=transfers_a_second * attribute(MEMORY_BUS_BITS) / 8,
        sm_count=attribute(SM_COUNT),
        shared_bytes=attribute(MOST_SHARED_BYTES),
    )


def only_hoppers() -> bool:
    return {gpu.arch for gpu in installed_gpus()} == {"90"}
