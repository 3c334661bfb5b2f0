"""The two ways in that need none of our Python: llama.cpp's own CMake project, and `llama_cpp.Llama`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ggml_flashrt import layout
from ggml_flashrt.host.binding import LIBRARY_VARIABLE, binding_dir
from ggml_flashrt.host.patches import host_patches
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from ggml_flashrt.host.toolkit import find_toolkit
from ggml_flashrt.host.tools import prepend_path

COMPLETE = """
import json, sys
from llama_cpp import Llama

llama = Llama(sys.argv[1], n_gpu_layers=-1, flash_attn=True, n_threads=1, n_threads_batch=1, verbose=False)
answer = llama.create_completion([5], max_tokens=8, temperature=0)
lines = [line for line in open("/proc/self/maps") if "/libllama." in line or "/libggml" in line]
mapped = {line.split(maxsplit=5)[5].strip() for line in lines}
print(json.dumps([answer["choices"][0]["text"], answer["usage"]["completion_tokens"], sorted(mapped)]))
llama.close()
"""


@pytest.fixture(scope="module")
def cmake():
    folder = pytest.importorskip("cmake", reason="a bundle does not build").CMAKE_BIN_DIR

    def run_cmake(*arguments, **options):
        return subprocess.run([Path(folder, "cmake"), *arguments], capture_output=True, text=True, **options)

    return run_cmake


def test_llama_cpps_own_project_takes_the_overlay_with_one_option(cmake, tmp_path):
    import ninja

    checkout, toolkit = tmp_path / "my llama.cpp", find_toolkit()
    shutil.copytree(sdist_dir() / read_pin().tree, checkout, ignore=shutil.ignore_patterns("*.gguf"))
    for patch in host_patches():
        subprocess.run(["patch", "-p1", "--quiet", "--input", patch], cwd=checkout, check=True)
    environment = (
        os.environ | prepend_path("PATH", Path(ninja.BIN_DIR)) | prepend_path("LIBRARY_PATH", toolkit / "lib64")
    )
    cuda = ("-DGGML_CUDA=ON", f"-DCUDAToolkit_ROOT={toolkit}", f"-DCMAKE_CUDA_COMPILER={toolkit}/bin/nvcc")
    options = ("-GNinja", "-DGGML_NATIVE=OFF", *cuda)
    done = cmake("-B", "build", *options, f"-DGGML_CUDA_FLASHRT={layout.CSRC}", cwd=checkout, env=environment)
    assert done.returncode == 0, done.stderr

    commands = json.loads((checkout / "build/compile_commands.json").read_text())
    by_name = {Path(entry["file"]).name: entry["command"] for entry in commands}
    assert "-DGGML_CUDA_FLASHRT" in by_name["ggml-cuda.cu"]
    assert "compute_75" in by_name["ggml-cuda.cu"]
    kernels = [entry["command"] for entry in commands if re.search(r"ggml-flashrt\.dir/\S+\.cu\.o", entry["command"])]
    assert len(kernels) >= len(list(layout.CSRC.rglob("*.cu"))) > 0
    for command in kernels:
        assert all(flag in command for flag in ("sm_90a", "-fmad=false", "FLASHRT_SM90A=1"))
        assert "compute_75" not in command
    links = (checkout / "build/build.ninja").read_text()
    assert re.search(r"^build bin/libggml-cuda\.so.*bin/libggml-flashrt\.so", links, re.MULTILINE)

    done = cmake("-B", "build", "-DBUILD_SHARED_LIBS=OFF", cwd=checkout, env=environment)
    assert (done.returncode, "-DBUILD_SHARED_LIBS=ON" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("host_has", "overlay_gets"),
    [
        ("120a-real;80-real;90-real", "120a-real;80-real;90a-real"),
        ("110-real;121a-real", "110-real;121a-real"),
        ("90", "90a-real;90-virtual"),
        ("86", "86;90-virtual"),
        ("75-real", "80-real"),
        ("61-virtual;75-virtual;80-virtual;89-real;90-virtual", "80-virtual;89-real;90a-real;90-virtual"),
        ("all-major", "name your GPUs"),
    ],
)
def test_the_overlays_architectures(cmake, tmp_path, host_has, overlay_gets):
    (tmp_path / "show.cmake").write_text(
        f'include("{layout.CSRC}/architectures.cmake")\nflashrt_architectures(out "{host_has}")\nmessage("<${{out}}>")'
    )
    done = cmake("-P", tmp_path / "show.cmake")
    assert (overlay_gets if done.returncode else f"<{overlay_gets}>") in " ".join(done.stderr.split())


def test_the_llama_class_runs_on_our_build(host, tiny_model, tmp_path):
    def complete(build):
        variables = {"PYTHONPATH": os.pathsep.join([str(binding_dir(host)), *sys.path]), LIBRARY_VARIABLE: str(build)}
        command = [sys.executable, "-c", COMPLETE, tiny_model("llama")]
        done = subprocess.run(command, env=os.environ | variables | STATS_ON, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        text, tokens, libraries = json.loads(done.stdout)
        assert {Path(library).parent for library in libraries} == {build}
        return (text, tokens), fire_counts(done.stderr)

    answer, fired = complete(host.flashrt)
    assert complete(host.stock) == (answer, {})
    assert answer[1] == 8
    assert bool(fired) == bool(host.devices)


@pytest.mark.skipif(layout.PREBUILT.exists(), reason="a bundle has no docs")
def test_the_manual_installs_the_pinned_binding():
    manual = (layout.PROJECT / "docs/building.md").read_text()
    assert re.findall(r"pip install llama-cpp-python==(\S+)", manual) == [read_pin().version]
