import shutil
from pathlib import Path

import pytest

from ggml_flashrt.cli.qualify import BINDINGS, PINS


@pytest.fixture
def qualify(host, run, tmp_path):
    """A function that runs the gates for llama, on copies of the project's files in `tmp_path`."""
    shutil.copytree(BINDINGS, tmp_path / "bindings")
    shutil.copy(PINS, tmp_path)
    files = ("--bindings", tmp_path / "bindings", "--pins", tmp_path / "pins.yaml", "--goldens", tmp_path / "goldens")
    return lambda *words, **variables: run("ggml-flashrt", "qualify", "--family", "llama", *files, *words, **variables)


@pytest.fixture
def edit(tmp_path):
    """A function that replaces text in one of those copies."""

    def replace(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new, 1))

    return replace


@pytest.fixture(scope="session")
def planted(tmp_path_factory, compile_library):
    """A function that gives the variables which plant one of the faults of faulty_patches.c."""
    library = compile_library(Path(__file__).with_name("faulty_patches.c"), tmp_path_factory.mktemp("fault") / "f.so")
    return lambda fault: {"LD_PRELOAD": str(library), "PLANT_FAULT": fault}
