"""Our CMake options against those of a plain `cmake -B build` in llama.cpp."""

import re
import subprocess
from pathlib import Path

import pytest

from ggml_flashrt import layout
from ggml_flashrt.host.build import BuildRequest
from ggml_flashrt.host.cmake_options import host_options
from ggml_flashrt.host.cmake_tree import CMakeTree
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.host.tools import cmake_program

pytest.importorskip("cmake", reason="a bundle does not build")
pytestmark = pytest.mark.skipif(layout.PREBUILT.exists(), reason="a bundle has no docs")

HOSTS_OWN = re.compile(r"GGML_(?!FLASHRT_)|LLAMA_|MTMD_|BUILD_SHARED_LIBS|CMAKE_BUILD_TYPE|CMAKE_(C|CXX)_FLAGS")
FINDINGS = re.compile(r"GGML_AVAILABLE_BACKENDS|\w+_FOUND")


def listed(heading):
    """The options in the first column of the manual's table under `heading`."""
    table = (layout.PROJECT / "docs/building.md").read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    return {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def differing(ours, theirs):
    options = {name for name in ours | theirs if HOSTS_OWN.match(name) and not FINDINGS.fullmatch(name)}
    return {name for name in options if ours.get(name) != theirs.get(name)}


def test_our_options_leave_upstreams_only_as_the_manual_says(tmp_path, monkeypatch):
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
    host = sdist_dir() / read_pin().tree
    ours, theirs = CMakeTree(tmp_path / "ours", None), CMakeTree(tmp_path / "theirs", None)
    ours.configure(host_options(host, "abc", [], None))
    ninja = f"-DCMAKE_MAKE_PROGRAM={theirs.tool_options['CMAKE_MAKE_PROGRAM']}"
    command = [cmake_program(), "-GNinja", ninja, "-S", host, "-B", theirs.work]
    subprocess.run(command, check=True, capture_output=True)
    assert "GGML_CUDA_FA_QUANTS" in theirs.cached_options()  # a CPU build declares the CUDA options too
    assert differing(ours.cached_options(), theirs.cached_options()) == listed("Option of llama.cpp")


def test_a_cuda_build_changes_no_more_and_a_portable_one_only_what_the_manual_says():
    def options(toolkit, **request):
        return host_options(Path("host"), "abc", ["90"], toolkit, BuildRequest(**request))

    assert differing(options(Path("cuda")), options(None)) == {"GGML_CUDA"}
    assert differing(options(Path("cuda"), archs=("90",)), options(Path("cuda"))) == listed(
        "Option of a portable build"
    )


def test_prebuilt_builds_for_another_kind_of_cpu_are_refused(host, run, tmp_path):
    for side in ("stock", "flashrt"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "libllama.so").symlink_to(host.stock / "libllama.so")
    probe, library = tmp_path / "flashrt" / host.probe.name, host.probe.read_bytes()
    for machine, status in ((library[18:20], 0), (b"\x16\x00", 2)):  # this machine's, and IBM Z
        probe.write_bytes(library[:18] + machine + library[20:])
        done = run("ggml-flashrt", "path", GGML_FLASHRT_BUILD=tmp_path)
        assert (done.returncode, "another kind of CPU" in done.stderr) == (status, bool(status)), done.stderr
