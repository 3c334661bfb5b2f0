"""The build scheme, with the real CMake and ninja on a toy host whose programs print which source they came from."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_flashrt import layout
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import PREBUILT_VARIABLE, BuildRequest, ensure_builds
from ggml_flashrt.host.builds import PROGRAMS
from ggml_flashrt.host.cmake_tree import CMakeTree
from ggml_flashrt.host.patches import host_patches
from ggml_flashrt.host.provenance import ORIGIN_FILE, Provenance, overlay_sha256, provenance

pytest.importorskip("cmake", reason="a bundle does not build")

CMAKE_LISTS = f"""
cmake_minimum_required(VERSION 3.24)
project(toy C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
add_library(llama SHARED ${{FLASHRT_HOST_DIR}}/word.c)
add_library(main OBJECT ${{FLASHRT_HOST_DIR}}/main.c)
foreach(program {" ".join(PROGRAMS)})
    add_executable(${{program}} $<TARGET_OBJECTS:main>)
    target_link_libraries(${{program}} llama)
endforeach()
if(GGML_CUDA_FLASHRT)
    add_library(flashrt-probe SHARED ${{GGML_CUDA_FLASHRT}}/probe.c)
endif()
"""
WORD = 'const char * word(void) {{ return "{}"; }}\n'
MAIN = "#include <stdio.h>\nconst char * word(void);\nint main(void) { return fputs(word(), stdout) < 0; }\n"


def write_patch(name, old, new, **saved_as):
    text = f"Why.\n\n--- a/word.c\n+++ b/word.c\n@@ -1 +1 @@\n-{WORD.format(old)}+{WORD.format(new)}"
    (layout.PATCHES / name).write_text(text, **saved_as)


def words(builds):
    return [subprocess.check_output([build / "llama-server"], text=True) for build in (builds.stock, builds.flashrt)]


def times(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def toy(tmp_path, empty_cache, monkeypatch):
    """A request for the toy host, which has one patch."""
    files = {
        "my host/ggml/CMakeLists.txt": "",
        "my host/word.c": WORD.format("stock"),
        "my host/main.c": MAIN,
        "project/CMakeLists.txt": CMAKE_LISTS,
        "project/csrc/probe.c": "int version = 1;\n",
        "project/patches/README": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for constant, name in (("CMAKE_LISTS", "CMakeLists.txt"), ("CSRC", "csrc"), ("PATCHES", "patches")):
        monkeypatch.setattr(layout, constant, tmp_path / "project" / name)
    write_patch("01.patch", "stock", "patched")
    return BuildRequest(cpu=True, source=tmp_path / "my host")


def test_only_the_patched_build_has_the_patch_and_the_probe(toy):
    builds = ensure_builds(toy)
    assert words(builds) == ["stock", "patched"]
    assert builds.probe.exists()
    assert not (builds.stock / builds.probe.name).exists()
    assert (toy.source / "word.c").read_text() == WORD.format("stock")


def test_an_overlay_edit_rebuilds_only_the_overlay(toy, capfd):
    builds = ensure_builds(toy)
    before = times(builds.flashrt)
    capfd.readouterr()
    ensure_builds(toy)
    assert capfd.readouterr().err == ""
    (layout.CSRC / "probe.c").write_text("int version = 2;\n")
    ensure_builds(toy)
    changed = {name for name, time in times(builds.flashrt).items() if time != before[name]}
    assert changed == {builds.probe.name, ORIGIN_FILE}


def test_patches_apply_in_order_and_come_off_again(toy):
    builds = ensure_builds(toy)
    untouched = times(builds.root / "source")["main.c"]
    write_patch("02.patch", "patched", "twice", encoding="utf-8-sig", newline="\r\n")
    assert words(ensure_builds(toy)) == ["stock", "twice"]
    for patch in layout.PATCHES.glob("*.patch"):
        patch.unlink()
    assert words(ensure_builds(toy)) == ["stock", "stock"]
    assert times(builds.root / "source")["main.c"] == untouched


def test_stock_is_rebuilt_unpatched_when_the_flags_change(toy):
    builds = ensure_builds(toy)
    before = (builds.stock / "libllama.so").read_bytes()
    layout.CMAKE_LISTS.write_text(CMAKE_LISTS + "target_compile_options(llama PRIVATE -O2)\n")
    assert words(ensure_builds(toy)) == ["stock", "patched"]
    assert (builds.stock / "libllama.so").read_bytes() != before
    assert not (builds.stock / builds.probe.name).exists()


def test_a_bad_patch_is_named_before_anything_is_built(toy, empty_cache):
    write_patch("02-stale.patch", "something else", "new")
    with pytest.raises(UserError, match=r"^02-stale\.patch does not apply .*update the patch\.$"):
        ensure_builds(toy)
    assert not list(empty_cache.rglob("*.o"))


def test_a_failed_build_resumes(toy):
    (toy.source / "word.c").write_text(WORD.format("stock") + "#error planted\n")
    with pytest.raises(UserError, match=r"^the build failed: .*planted.*resume\.$"):
        ensure_builds(toy)
    (toy.source / "word.c").write_text(WORD.format("stock"))
    assert words(ensure_builds(toy)) == ["stock", "patched"]


def test_two_builds_at_once_agree(toy):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(ensure_builds, [toy, toy])
    assert first == second
    assert words(first) == ["stock", "patched"]


def test_prebuilt_builds_are_used_after_a_move(toy, tmp_path, monkeypatch):
    moved = ensure_builds(toy).root.rename(tmp_path / "moved")
    monkeypatch.setenv(PREBUILT_VARIABLE, str(moved))
    assert words(ensure_builds()) == ["stock", "patched"]
    with pytest.raises(UserError, match="cannot change the prebuilt"):
        ensure_builds(toy)
    monkeypatch.setenv(PREBUILT_VARIABLE, str(moved / "flashrt"))
    with pytest.raises(UserError, match="holds stock/ and flashrt/"):
        ensure_builds()


def test_the_hash_is_that_of_what_was_built(toy, monkeypatch):
    hashes = [provenance(ensure_builds(toy)).overlay_sha256]
    (layout.CSRC / "probe.c").write_text("int version = 2;\n")
    hashes.append(provenance(ensure_builds(toy)).overlay_sha256)
    write_patch("02.patch", "patched", "twice")
    builds = ensure_builds(toy)
    hashes.append(provenance(builds).overlay_sha256)
    assert len(set(hashes)) == 3

    write_patch("02.patch", "patched", "twice", encoding="utf-8-sig", newline="\r\n")
    (layout.CSRC / "probe.c~").write_text("an editor's backup")
    assert overlay_sha256(host_patches()) == hashes[-1]

    (layout.CSRC / "probe.c").write_text("int version = 3;\n")
    monkeypatch.setenv(PREBUILT_VARIABLE, str(builds.root))
    assert provenance(ensure_builds()) == Provenance("custom", None, hashes[-1])
    (builds.flashrt / ORIGIN_FILE).write_text('{"version": 1, "host"')
    with pytest.raises(UserError, match="is damaged"):
        provenance(builds)
    (builds.flashrt / ORIGIN_FILE).unlink()
    assert provenance(builds) == Provenance()


def test_an_edit_during_the_build_is_built_too(toy, monkeypatch):
    build = CMakeTree.build

    def build_then_edit(tree, targets):
        build(tree, targets)
        write_patch("02.patch", "patched", "twice")

    monkeypatch.setattr(CMakeTree, "build", build_then_edit)
    builds = ensure_builds(toy)
    assert words(builds) == ["stock", "twice"]
    assert provenance(builds).overlay_sha256 == overlay_sha256(host_patches())
