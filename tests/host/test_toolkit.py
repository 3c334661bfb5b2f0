import ctypes
from pathlib import Path

import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.host import cupti_library, toolkit
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.driver import Gpu, driver_cuda, driver_version, installed_gpus
from ggml_flashrt.host.finished import Finished, write_finished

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


def test_a_conda_environment_is_a_toolkit(wheels, tmp_path, monkeypatch):
    toolkit.complete_wheels(wheels)
    (wheels / "lib64").unlink()
    environment = tmp_path / "env"
    (environment / "targets").mkdir(parents=True)
    root = wheels.rename(environment / "targets/x86_64-linux")
    (root / "bin").rename(environment / "bin")
    (root / "bin").mkdir()
    (root / "bin/nvcc").symlink_to("../../../bin/nvcc")
    monkeypatch.setenv("CUDA_HOME", str(environment))
    assert toolkit.find_toolkit() == root
    assert (toolkit.nvcc_program(root), toolkit.library_folder(root)) == (environment / "bin/nvcc", root / "lib")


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
    assert driver_cuda(str(driver)) == (13, 0)
    assert driver_cuda(str(tmp_path / "absent.so")) is None


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A function that makes up a machine's GPUs, driver and installed toolkits."""
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolkit, "INSTALLS", tmp_path)
    monkeypatch.setattr(toolkit, "wheel_toolkit", lambda: Path("wheels"))

    def make(gpus, driver, releases):
        monkeypatch.setattr(toolkit, "installed_gpus", lambda: [Gpu(arch, 0, 0, 0) for arch in gpus])
        monkeypatch.setattr(toolkit, "driver_cuda", lambda: driver)
        for major, minor in releases:
            root = tmp_path / f"cuda-{major}.{minor}"
            for name in (*toolkit.NEEDED, *(f"lib64/{name}" for name in (*toolkit.LIBRARIES, "stubs/libcuda.so"))):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).touch(mode=0o755)
            (root / "include/cuda.h").write_text(f"#define CUDA_VERSION {major * 1000 + minor * 10}\n")
            (root / "bin/nvcc").write_text(f"#!/bin/sh\necho {'sm_61' * (major < 13)} sm_75 sm_90 sm_120\n")

    return make


@pytest.mark.parametrize(
    ("archs", "gpus", "driver", "installed", "chosen"),
    [
        (["90"], ["90"], (13, 0), [(13, 0), (12, 9)], "cuda-13.0"),
        (["90"], ["90"], (12, 6), [(13, 0), (12, 9)], "cuda-12.9"),
        (["61", "90"], ["61", "90"], (13, 0), [(13, 0), (12, 8)], "cuda-12.8"),
        (["90"], ["90"], (13, 0), [(11, 8)], "wheels"),
        (["121a"], [], None, [(12, 8)], "wheels"),
        (["110"], ["110"], (13, 0), [(12, 9)], "wheels"),  # Jetson Thor
        (["121"], ["121"], (13, 0), [], "wheels"),  # DGX Spark
        (["90"], ["75"], (12, 2), [], "wheels"),  # for another machine, which has its own driver
    ],
)
def test_the_toolkit_suits_the_gpus_and_the_driver(machine, archs, gpus, driver, installed, chosen):
    machine(gpus, driver, installed)
    assert toolkit.find_toolkit(archs).name == chosen


@pytest.mark.parametrize(
    ("archs", "driver", "installed", "message"),
    [
        (["90"], (12, 8), [], "does not run on this driver for CUDA 12.8; update the driver .* or install"),
        (["90"], (12, 8), [(11, 8)], "CUDA 11.8 in .* is older than 12.8, and CUDA 13.0"),
        (["90"], (12, 2), [(12, 9)], "driver is for CUDA 12.2, and the builds need 12.4; update"),
        (["61", "90"], (13, 0), [(13, 0)], "cannot build for sm_61; hide the older GPU with CUDA_VISIBLE_DEVICES"),
        (["99"], (13, 0), [], "cannot build for sm_99; check the number"),
        (["120f"], (13, 0), [], "sm_120f .* as in --arch 120"),
        (["80a"], (13, 0), [], "sm_80a .* as in --arch 80"),
    ],
)
def test_what_no_toolkit_can_do_is_refused(machine, archs, driver, installed, message):
    machine(["90"], driver, installed)
    with pytest.raises(UserError, match=message):
        toolkit.find_toolkit(archs)


def test_wheels_without_cupti_get_it_in_place(wheels, tmp_path, empty_cache, monkeypatch):
    def pip(arguments, _what):
        library = arguments[2] / toolkit.WHEEL_ROOT / "lib/libcupti.so.12"
        library.parent.mkdir(parents=True)
        library.write_text(arguments[3])

    def library_for(root):
        write_finished(tmp_path, Finished("", str(root), [], False, [], [], []))
        return cupti_library.cupti_library(Builds(tmp_path))

    toolkit.complete_wheels(wheels)
    monkeypatch.setattr(cupti_library, "pip", pip)
    assert library_for(wheels) == "libcupti.so.12"  # a toolkit of the user's is left alone
    root = toolkit.wheel_folder() / toolkit.WHEEL_ROOT
    root.parent.mkdir(parents=True)
    wheels.rename(root)
    assert Path(library_for(root)).read_text() == f"cuda-toolkit[cupti]=={toolkit.WHEEL_VERSION}"
    assert toolkit.is_complete(root)
    assert library_for(wheels) == "libcupti.so.13"  # as for a bundle, whose toolkit is not here
