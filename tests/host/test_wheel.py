"""The wheel, unpacked away from the checkout as pip would install it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ggml_flashrt import __version__, layout
from ggml_flashrt.cache import CACHE_VARIABLE, cache_dir
from ggml_flashrt.cli.main import command_modules
from ggml_flashrt.cli.qualify import BINDINGS, PINS
from ggml_flashrt.host.build import PREBUILT_VARIABLE, BuildRequest
from ggml_flashrt.host.entry import sources_digest
from ggml_flashrt.host.mirror import list_files
from ggml_flashrt.host.pin import read_pin

wheels = pytest.importorskip("hatchling.builders.wheel", reason="needs the dev extra")
pytestmark = pytest.mark.skipif(layout.PREBUILT.exists(), reason="a bundle does not build")

PRINT_PATHS = """
from ggml_flashrt import layout
from ggml_flashrt.cli.qualify import BINDINGS, GOLDENS, PINS
print(GOLDENS.resolve(), layout.CMAKE_LISTS, layout.CSRC, layout.PIN, layout.PATCHES, BINDINGS, PINS, sep="\\n")
"""
PRINT_SOURCES = "from ggml_flashrt.host.entry import *; print(sources_digest(BuildRequest()))"
PRINT_COMMANDS = """
from ggml_flashrt.cli.main import cli
print(*(cli.get_command(None, name).name for name in cli.list_commands(None)))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = wheels.WheelBuilder(str(layout.PROJECT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site packages")
    return folder / "site packages"


@pytest.fixture
def python(site, tmp_path):
    """A function that runs Python on the unpacked wheel, in an empty folder."""
    environment = os.environ | {"PYTHONPATH": str(site), CACHE_VARIABLE: str(tmp_path / "cache")}
    return lambda *words, **variables: subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=environment | variables, capture_output=True, text=True
    )


def contents(path):
    return {name: file.read_bytes() for name, file in list_files(path).items()} if path.is_dir() else path.read_bytes()


def test_the_wheel_adds_one_top_level_name(site):
    assert {path.name for path in site.iterdir()} == {"ggml_flashrt", f"ggml_flashrt-{__version__}.dist-info"}


def test_the_wheel_has_every_module_and_template(site):
    def modules(package):
        return {path.relative_to(package) for path in package.rglob("*") if path.suffix in (".py", ".html")}

    assert modules(site / "ggml_flashrt") == modules(layout.PACKAGE)


def test_an_installed_copy_reads_its_own_files_and_keeps_goldens_outside(site, python, tmp_path):
    done = python("-c", PRINT_PATHS)
    assert done.returncode == 0, done.stderr
    goldens, *installed = map(Path, done.stdout.splitlines())
    assert goldens == tmp_path / "qualification" / "goldens"
    originals = (layout.CMAKE_LISTS, layout.CSRC, layout.PIN, layout.PATCHES, BINDINGS, PINS)
    for copy, original in zip(installed, originals, strict=True):
        assert copy.is_relative_to(site)
        assert contents(copy) == contents(original)


def test_the_installed_cmake_lists_finds_our_folders(site):
    project = site / layout.PACKAGED_PROJECT.relative_to(layout.PROJECT)
    folders = re.findall(r"add_subdirectory\(([\w/]+) \w+\)", (project / "CMakeLists.txt").read_text())
    assert [(project / folder / "CMakeLists.txt").is_file() for folder in folders] == [True, True]


def test_an_installed_copy_has_every_source_and_command(python):
    assert python("-c", PRINT_SOURCES).stdout.strip() == sources_digest(BuildRequest())
    assert python("-c", PRINT_COMMANDS).stdout.split() == sorted(command_modules())


def test_an_installed_copy_compares_and_serves(python, host, tiny_model):
    variables = {PREBUILT_VARIABLE: str(host.root), CACHE_VARIABLE: str(cache_dir())}
    for command, shown in (("compare --quick", "320 of 320"), ("serve --version", read_pin().commit)):
        done = python("-m", "ggml_flashrt", *command.split(), "-m", tiny_model("llama"), **variables)
        assert (done.returncode, shown in done.stdout + done.stderr) == (0, True), done.stderr


def test_an_installed_copy_names_its_own_way_to_the_extra(python):
    without_torch = "import sys; sys.modules['torch'] = None; from ggml_flashrt.cli.main import main; main()"
    done = python("-c", without_torch, "quantize", "owner/model", "out.gguf")
    assert (done.returncode, "pip install 'ggml-flashrt[hf]'" in done.stderr) == (2, True), done.stderr


def test_an_installed_copy_refuses_to_bundle(python, tmp_path):
    done = python("-m", "ggml_flashrt", "bundle", "out.tar.xz")
    assert done.returncode == 2
    assert "in a checkout" in done.stderr
    assert not list(tmp_path.iterdir())
