"""The pins and manifest gates."""

import json
from dataclasses import replace

import pytest

from ggml_flashrt import layout
from ggml_flashrt.cli.qualify import BINDINGS, PINS
from ggml_flashrt.documents import read_document
from ggml_flashrt.gates.bindings import StockPart, read_bindings
from ggml_flashrt.gates.golden import Golden
from ggml_flashrt.gates.manifest import check_manifest
from ggml_flashrt.gates.pins import Host, Pins, check_pins
from ggml_flashrt.host.patches import host_patches
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.published import ALL_PRESETS

LLAMA = read_bindings(BINDINGS, ("llama",))["llama"]
PINNED = read_document(PINS, "pins", Pins)


def test_the_script_finds_every_family_green_whatever_the_shell_has_set(host, run, tmp_path):
    script = layout.PROJECT / "qualification" / "run_qualification.py"
    done = run(script, "--json", tmp_path / "report", GGML_FLASHRT_NO_QKV=1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not run  e2e" in done.stdout
    gates = ["pins", *(f"manifest {preset.family}" for preset in ALL_PRESETS.values()), "pins pi05", "manifest pi05"]
    assert json.loads((tmp_path / "report").read_text())["problems"] == {gate: [] for gate in gates}


def test_the_catalog_has_each_window_with_its_version_and_level(host, qualify):
    rows = [line.split()[:3] for line in qualify("--catalog").stdout.rpartition("--\n")[2].splitlines()]
    assert rows == [[window.name, str(window.version), window.level] for window in Rig(host).windows]


def test_a_bumped_version_is_red_and_stops_a_new_golden(qualify, edit, tmp_path):
    version = PINNED.structures["qkv"]
    edit("pins.yaml", f" qkv: {version}", f" qkv: {version + 1}")
    done = qualify("--update-golden")
    assert done.returncode == 1
    assert f"qkv is pinned at version {version + 1}, but the catalog has {version}" in done.stdout
    assert not (tmp_path / "goldens").exists()


def test_pins_of_other_structures_and_another_host_are_red(host):
    structures = {"gone" if name == "oproj" else name: version for name, version in PINNED.structures.items()}
    problems = "\n".join(check_pins(Rig(host), Pins(Host("0123abcde", "00"), structures)))
    for problem in (
        "oproj is in the catalog but not pinned",
        "gone is pinned but not in the catalog",
        "commit is pinned as 0123abcde",
        "sha256 is pinned as 00",
        "flashrt llama-server does not report commit 0123abcde",
    ):
        assert problem in problems


def test_a_patch_that_does_not_apply_is_red(host, tmp_path, monkeypatch):
    for name in ("first.patch", "second.patch"):
        (tmp_path / name).write_bytes(host_patches()[0].read_bytes())
    monkeypatch.setattr(layout, "PATCHES", tmp_path)
    (problem,) = check_pins(Rig(host), PINNED)
    assert problem.startswith("second.patch does not apply")


def test_a_segment_removed_from_the_file_is_red(qualify, edit):
    edit("bindings/llama.yaml", "  dense FFN:", "  # dense FFN:")
    done = qualify()
    assert done.returncode == 1
    for graph, structure in (("decode", "denseffn"), ("batch", "b_denseffn"), ("prefill", "p_denseffn")):
        assert f"{graph} graph: the nodes that {structure} takes are unmapped" in done.stdout


@pytest.mark.parametrize("section", ["segments", "stock"])
def test_the_manifest_needs_every_part(host, section):
    parts = getattr(LLAMA, section)
    for removed in parts:
        binding = replace(LLAMA, **{section: {name: part for name, part in parts.items() if name != removed}})
        assert "unmapped" in "".join(check_manifest(Rig(host), binding)), removed


@pytest.mark.parametrize("window", ["qkrope", "b_attn", "p_oproj", "attn"])
def test_a_window_that_never_fires_is_red(host, window):
    problems = list(check_manifest(Rig(host, {f"GGML_FLASHRT_NO_{window.upper()}": "1"}), LLAMA))
    assert problems[0].endswith(f": {window} never fires")
    assert ("unmapped nodes" in "".join(problems)) == (window != "p_oproj")  # smaller windows take all of that


def test_parts_that_are_not_there_are_red(host):
    stock = LLAMA.stock | {"norms": replace(LLAMA.stock["embedding"], nodes={"RMS_NORM *": 1}, graphs=["batch"])}
    assert list(check_manifest(Rig(host), replace(LLAMA, segments=LLAMA.segments | {"new": ["ssm"]}, stock=stock))) == [
        "new: ssm is not in the catalog",
        "batch graph: norms: stock runs 0 of `RMS_NORM *`, not 1",
    ]


def test_a_bound_lets_windows_take_more_and_never_less(host):
    stock = LLAMA.stock | {"later": StockPart("no window takes it yet", at_most={"FLASH_ATTN_EXT *": 3})}
    segments = {name: structures for name, structures in LLAMA.segments.items() if name != "attention"}
    binding = replace(LLAMA, segments=segments, stock=stock, optional=["*attn*"])
    assert not list(check_manifest(Rig(host), binding))
    assert not list(check_manifest(Rig(host, {"GGML_FLASHRT_NO_ATTN": "1"}), binding))
    (problem,) = check_manifest(Rig(host, {"GGML_FLASHRT_NO_ATTN": "1"}), replace(binding, stock=LLAMA.stock))
    assert problem.startswith("decode graph: unmapped nodes: 3")
    assert list(check_manifest(Rig(host), replace(LLAMA, optional=["ssm*"]))) == [
        "optional: ssm* is not in the catalog"
    ]


@pytest.mark.parametrize("family", ["flint", "granitemoe", "llama", "qwen3moe"])
def test_the_committed_golden_opens_and_is_for_the_pinned_host_and_windows(family):
    path = layout.PROJECT / f"qualification/goldens/{family}-tiny.nvidia-h100-80gb-hbm3.yaml"
    golden = read_document(path, "golden", Golden)
    assert golden.setup["host"] == PINNED.host.commit
    assert {"qkv", "b_qkv", "p_qkv"} <= set(golden.fired) <= set(PINNED.structures)
    assert [len(golden.answers[name].tokens) for name in ("decode", "batch", "prefill")] == [16] * 3
