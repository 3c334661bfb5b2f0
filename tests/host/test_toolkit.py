import ctypes
from pathlib import Path

import pytest

from ggml_flashrt.host import toolkit
from ggml_flashrt.host.driver import Gpu, driver_version, installed_gpus

HEADER = """
#define CUDA_VERSION 12080
#define cuMemAlloc cuMemAlloc_v2
CUresult CUDAAPI cuInit(unsigned int Flags);
CUresult CUDAAPI cuMemAlloc(CUdeviceptr *dptr, size_t bytesize);
"""


@pytest.fixture
def wheels(tmp_path):
    """The files of NVIDIA's wheels that matter here."""
    root = tmp_path / "cu13"
    for name in ("bin/nvcc", "include/cublas_v2.h", "include/nvml.h", *(f"lib/{lib}.13" for lib in toolkit.LIBRARIES)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "include/cuda.h").write_text(HEADER)
    return root


def test_completed_wheels_are_a_toolkit(wheels, monkeypatch):
    assert not toolkit.is_complete(wheels)
    toolkit.complete_wheels(wheels)
    monkeypatch.setenv("CUDA_HOME", str(wheels))
    assert toolkit.find_toolkit() == wheels
    assert toolkit.toolkit_version(wheels) == "12.8"


def test_a_toolkit_without_cublas_is_incomplete(wheels):
    toolkit.complete_wheels(wheels)
    (wheels / "include/cublas_v2.h").unlink()
    assert not toolkit.is_complete(wheels)


def test_the_stub_has_renamed_calls_and_no_gpu(wheels):
    toolkit.complete_wheels(wheels)
    stub = str(wheels / "lib64/stubs/libcuda.so.1")
    assert ctypes.CDLL(stub).cuMemAlloc_v2() == toolkit.CUDA_ERROR_STUB_LIBRARY
    assert installed_gpus(stub) == []


def test_the_driver_gives_architecture_bandwidth_and_version(tmp_path, compile_library):
    driver = compile_library(Path(__file__).with_name("h100_driver.c"), tmp_path / "driver.so")
    assert installed_gpus(str(driver)) == [Gpu("90", pytest.approx(3.35e12, rel=0.001), 132, 227 << 10)]
    assert installed_gpus(str(tmp_path / "absent.so")) == []
    assert driver_version(str(driver)) == "580.1.02"
    assert driver_version(str(tmp_path / "absent.so")) is None
