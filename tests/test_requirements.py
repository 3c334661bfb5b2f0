"""CI installs the `hf` extra, and most users do not."""

import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from ggml_flashrt import layout


def test_users_get_no_major_version_that_transformers_keeps_from_ci():
    pytest.importorskip("transformers")
    project = tomllib.loads((layout.PROJECT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    ours = {each.name: each for each in map(Requirement, project["dependencies"] + extras["policy"] + extras["soak"])}
    theirs = [each for each in map(Requirement, metadata.requires("transformers")) if not each.marker]
    later = {each: f"{Version(metadata.version(each.name)).major + 1}.0" for each in theirs if each.name in ours}
    held_back = {each.name: version for each, version in later.items() if version not in each.specifier}
    assert held_back
    assert [name for name, version in held_back.items() if version in ours[name].specifier] == []
