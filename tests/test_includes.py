"""Includes point one way between the overlay's folders."""

import re

import pytest

from ggml_flashrt import layout

# What each folder may include, beside its own files. Matchers choose no kernels, and the reference shares no code with
# them.
BELOW = {
    "core": set(),
    "plan": {"core"},
    "kernels": {"core", "plan"},
    "lower": {"core", "plan", "kernels"},
    "match": {"core", "plan"},
    "reference": {"core", "plan"},
    "runtime": {"core", "plan", "kernels", "lower", "match", "reference"},
    "probe": {"core", "plan", "lower", "match", "reference", "runtime"},
}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def wrong_includes(root):
    def is_wrong(path, name):
        folder, target = path.relative_to(root).parts[0], name.partition("/")[0]
        needs_cuda = name.endswith(".cuh") or name.startswith("cuda")
        plain = folder in ("plan", "lower", "match", "reference", "probe")
        return target == ".." or target in BELOW.keys() - BELOW[folder] - {folder} or (plain and needs_cuda)

    sources = [path for path in root.glob("*/**/*.*") if path.suffix != ".txt"]
    return [(path.name, name) for path in sources for name in INCLUDE.findall(path.read_text()) if is_wrong(path, name)]


def test_every_folder_has_a_place():
    assert {path.name for path in layout.CSRC.iterdir() if path.is_dir()} == set(BELOW)


def test_no_include_points_up_or_across():
    assert wrong_includes(layout.CSRC) == []


@pytest.mark.parametrize("name", ["lower/lower.h", "../kernels/moe/ffn.h", "core/launch.cuh", "cuda_runtime.h"])
def test_a_planted_include_is_seen(tmp_path, name):
    (tmp_path / "match").mkdir()
    (tmp_path / "match/walk.h").write_text(f'#include "plan/plans.h"\n#include "{name}"\n')
    assert wrong_includes(tmp_path) == [("walk.h", name)]
