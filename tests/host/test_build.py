"""The build scheme, with the real CMake and ninja on a toy host whose programs print which source they came from."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ggml_flashrt import layout
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import finished
from ggml_flashrt.host.build import PREBUILT_VARIABLE, BuildRequest, ensure_builds, ensure_matchers, update_builds
from ggml_flashrt.host.build_progress import BuildProgress
from ggml_flashrt.host.builds import PROGRAMS, SERVER, Targets
from ggml_flashrt.host.cmake_tree import CMakeTree
from ggml_flashrt.host.patches import host_patches
from ggml_flashrt.host.provenance import ORIGIN_FILE, Origin, Provenance, overlay_sha256, provenance, write_origin

pytest.importorskip("cmake", reason="a bundle does not build")

CMAKE_LISTS = f"""
cmake_minimum_required(VERSION 3.24)
project(toy C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
add_library(llama SHARED ${{FLASHRT_HOST_DIR}}/word.c)
add_library(main OBJECT ${{FLASHRT_HOST_DIR}}/main.c)
if(WORD_LEVEL)
    target_compile_options(llama PRIVATE -O${{WORD_LEVEL}})
endif()
foreach(name LLAMA_OPENSSL GGML_NATIVE GGML_OPENMP GGML_LLAMAFILE GGML_CPU_REPACK GGML_RPC
        FLASHRT_PRECOMPILE CMAKE_CXX_FLAGS_RELEASE)
    option(${{name}} "" OFF)
endforeach()
find_file(SSL ssl.h PATHS ${{FLASHRT_HOST_DIR}}/../ssl NO_DEFAULT_PATH)
if(SSL)
    target_compile_definitions(llama PRIVATE CPPHTTPLIB_OPENSSL_SUPPORT)
    target_link_options(llama PRIVATE -Wl,--defsym=has_tls=1)
endif()
foreach(program llama-cli {" ".join(PROGRAMS)})
    add_executable(${{program}} $<TARGET_OBJECTS:main>)
    target_link_libraries(${{program}} llama)
endforeach()
if(GGML_CUDA_FLASHRT)
    add_library(flashrt-probe SHARED ${{GGML_CUDA_FLASHRT}}/probe.c)
    add_custom_target(flashrt-policy)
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


def programs(folder):
    return {path.name for path in folder.iterdir() if not path.suffix}


def option(builds, name):
    return CMakeTree(builds.root, None).cached_options()[name]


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
    update_builds(toy)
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

    def build_then_edit(tree, *arguments, **options):
        build(tree, *arguments, **options)
        write_patch("02.patch", "patched", "twice")

    monkeypatch.setattr(CMakeTree, "build", build_then_edit)
    builds = ensure_builds(toy)
    assert words(builds) == ["stock", "twice"]
    assert provenance(builds).overlay_sha256 == overlay_sha256(host_patches())


def test_a_fault_in_our_code_shows_before_the_host_compiles(toy, empty_cache):
    (layout.CSRC / "probe.c").write_text("#error planted\n")
    with pytest.raises(UserError, match="planted"):
        ensure_builds(toy)
    assert not list(empty_cache.rglob("*.o"))


def test_finished_builds_need_no_program_lock_or_write(toy, empty_cache, monkeypatch):
    builds = ensure_builds(toy)
    before = {path: path.stat().st_mtime_ns for path in empty_cache.rglob("*")}
    with monkeypatch.context() as without:
        without.delattr(subprocess, "Popen")
        without.delattr("filelock.FileLock")
        assert ensure_builds(toy) == ensure_builds(toy, SERVER) == builds
    assert {path: path.stat().st_mtime_ns for path in empty_cache.rglob("*")} == before


@pytest.mark.parametrize("lost", ["stock/libllama.so", "flashrt/llama-server", finished.FILE])
def test_a_lost_file_is_made_again(toy, lost):
    (ensure_builds(toy).root / lost).unlink()
    assert words(ensure_builds(toy)) == ["stock", "patched"]


def test_a_cache_that_cannot_be_written_is_one_line(toy, empty_cache):
    empty_cache.mkdir()
    (empty_cache / "builds").touch()
    with pytest.raises(UserError, match=r"is missing or out of date, and cannot be written: .* of your own\.$"):
        ensure_builds(toy)


def test_a_server_waits_for_no_other_program_and_programs_are_kept(toy):
    builds = ensure_builds(toy, SERVER)
    assert (programs(builds.stock), programs(builds.flashrt)) == ({"llama-bench"}, {"llama-server"})
    ensure_builds(toy, Targets((), ("llama-cli",)))
    write_patch("02.patch", "patched", "twice")
    assert words(ensure_builds(toy)) == ["stock", "twice"]
    assert (programs(builds.stock), programs(builds.flashrt)) == ({*PROGRAMS}, {*PROGRAMS, "llama-cli"})


def test_the_matchers_need_only_two_libraries_and_take_finished_builds(toy):
    quick = ensure_matchers(toy)
    assert set(times(quick.flashrt)) == {"libllama.so", quick.probe.name, ORIGIN_FILE}
    assert not quick.stock.exists()
    assert ensure_builds(toy, SERVER) == ensure_matchers(toy) != quick


def test_builds_are_native_unless_they_must_travel(toy):
    assert option(ensure_builds(toy), "GGML_NATIVE") == "ON"
    assert option(ensure_builds(replace(toy, portable=True)), "GGML_NATIVE") == "OFF"
    assert option(ensure_builds(toy), "GGML_NATIVE") == "OFF"  # as in an image that has no compiler
    assert option(update_builds(toy), "GGML_NATIVE") == "ON"


def test_native_builds_are_not_run_on_a_lesser_cpu(toy, monkeypatch):
    builds = ensure_builds(toy)
    record = finished.read_finished(builds.root)
    assert record.runs_here(builds.root)
    monkeypatch.setattr(finished, "cpu_instructions", lambda: record.instructions[1:])
    assert not record.runs_here(builds.root)


@pytest.mark.parametrize(("driver", "kept"), [((12, 9), None), ((13, 0), "13.1")])
def test_builds_that_the_driver_cannot_run_are_not_taken(toy, monkeypatch, driver, kept):
    write_origin(ensure_builds(toy, SERVER).flashrt, Origin(cuda="13.1"))
    monkeypatch.setattr("ggml_flashrt.host.build.driver_for", lambda _archs: driver)
    assert provenance(ensure_builds(toy, SERVER)).cuda == kept


def test_the_users_options_reach_both_builds_of_an_entry_of_their_own(toy):
    plain, tuned = ensure_builds(toy), ensure_builds(replace(toy, cmake=("WORD_LEVEL=2",)))
    for side in ("stock", "flashrt"):
        assert (plain.root / side / "libllama.so").read_bytes() != (tuned.root / side / "libllama.so").read_bytes()
    assert ensure_builds(toy) == plain


@pytest.mark.parametrize(("given", "cause"), [("WORD_LEVL=2", "no CMake option WORD_LEVL"), ("GGML_CUDA=ON", "--arch")])
def test_a_wrong_option_is_refused(toy, empty_cache, given, cause):
    with pytest.raises(UserError, match=cause):
        ensure_builds(replace(toy, cmake=(given,)))
    assert not list(empty_cache.rglob("*.o"))


def test_a_lacking_part_is_named_and_taken_up_once_it_is_installed(toy, capfd):
    request = replace(toy, cmake=("LLAMA_OPENSSL=ON",))
    builds = ensure_builds(request)
    assert capfd.readouterr().err == "TLS, and so -hf, is left out; install libssl-dev, then run the build command.\n"
    (builds.root / "ssl").mkdir()
    (builds.root / "ssl/ssl.h").touch()
    update_builds(request)
    assert capfd.readouterr().err == ""
    assert all(b"has_tls" in (build / "libllama.so").read_bytes() for build in (builds.stock, builds.flashrt))


def test_progress_estimates_the_time_left(capfd):
    progress = BuildProgress("Building", iter([0, 5, 120, 125, 590, 700]).__next__)
    for done in (1, 20, 21, 98, 100):
        progress.update(done, 100)
    assert capfd.readouterr().err.splitlines() == [
        "Building: 20 of 100 steps, about 8 min left",
        "Building: 98 of 100 steps, under a minute left",
    ]


def test_only_our_own_warnings_are_shown(toy, capfd):
    (layout.CSRC / "probe.c").write_text("#warning ours\nint version;\n")
    (toy.source / "main.c").write_text(f"#warning theirs\n{MAIN}")
    ensure_builds(toy)
    shown = capfd.readouterr().err
    assert ("#warning ours" in shown, "theirs" in shown) == (True, False)


def test_an_unknown_program_is_named(toy):
    with pytest.raises(UserError, match="unknown target 'llama-clj'"):
        ensure_builds(toy, Targets((), ("llama-clj",)))
