"""Fixtures for all tests, and the skipping of those that need a GPU."""

import os
import shutil
import subprocess
import sys
from functools import cache

import pytest

from ggml_flashrt import layout
from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.host.binding import load_binding
from ggml_flashrt.host.build import PREBUILT_VARIABLE, ensure_builds
from ggml_flashrt.host.driver import installed_gpus
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.synth import synthesize

NO_GPU = "needs an NVIDIA GPU"
NO_SANITIZER = "needs compute-sanitizer on the PATH"
NOTICES = {
    NO_GPU: "NO GPU: {} tests did not run, so no kernel was checked outside the emulator",
    NO_SANITIZER: "NO COMPUTE-SANITIZER: {} tests did not run, so no memory access or race was checked",
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself, so it must run without -n")
    sanitizer = item.get_closest_marker("sanitizer")
    if (sanitizer or item.get_closest_marker("gpu")) and not installed_gpus():
        pytest.skip(NO_GPU)
    if sanitizer and not shutil.which("compute-sanitizer"):
        pytest.skip(NO_SANITIZER)


def pytest_terminal_summary(terminalreporter):
    for reason, notice in NOTICES.items():
        if count := sum(reason in str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])):
            terminalreporter.write_sep("!", notice.format(count), red=True)


@pytest.fixture(scope="session")
def host(pytestconfig):
    """The stock and the patched build, made now if need be."""
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        return ensure_builds()


@pytest.fixture
def hopper(host):
    if not host.on_hopper:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session")
def llama(host):
    """The `llama_cpp` module, running the patched build in this process."""
    return load_binding(host.flashrt)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a preset's name, with or without `-tiny`, to the path of its tiny form."""
    folder = tmp_path_factory.mktemp("models")

    @cache
    def write(preset):
        synthesize(ALL_PRESETS[preset], folder / f"{preset}.gguf")
        return folder / f"{preset}.gguf"

    return lambda name: write(name.removesuffix("-tiny") + "-tiny")


@pytest.fixture
def with_zeros(tmp_path):
    """A function that gives a copy of a model in which one tensor is all zeros."""

    def copy(model, name):
        path = shutil.copy(model, tmp_path / "with-zeros.gguf")
        (tensor,) = (tensor for tensor in check_model(path).tensors if tensor.name == name)
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(tensor.nbytes), tensor.offset)
        return path

    return copy


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache folder of the test's own, and no prebuilt builds."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "a cache"))
    monkeypatch.delenv(PREBUILT_VARIABLE, raising=False)
    monkeypatch.setattr(layout, "PREBUILT", tmp_path / "no prebuilt")
    return tmp_path / "a cache"


@pytest.fixture(scope="session")
def command_line():
    """A function that gives the command line of `ggml-flashrt` or of a script in harness/."""

    def line(program, *arguments):
        start = ["-m", "ggml_flashrt"] if program == "ggml-flashrt" else [layout.PROJECT / "harness" / program]
        return [sys.executable, *map(str, [*start, *arguments])]

    return line


@pytest.fixture
def run(command_line, monkeypatch):
    """A function that runs such a command line as a user would; keywords are environment variables."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def run_command(*words, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command_line(*words), env=environment, capture_output=True, text=True)

    return run_command


@pytest.fixture(scope="session")
def write_program():
    """A function that writes a Python script which stands in for a program."""

    def write(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link to the real program
        path.write_text(f"#!/usr/bin/env python3\nimport json, os, sys\n{body}\n")
        path.chmod(0o755)

    return write


@pytest.fixture(scope="session")
def compile_library():
    """A function that compiles one C file into a shared library."""

    def compile_c(source, out, *flags):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", out, *flags], check=True)
        return out

    return compile_c
