import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy
import pytest

from ggml_flashrt import layout
from ggml_flashrt.host.bundle import TOP_FOLDER, write_bundle
from ggml_flashrt.host.provenance import provenance

pytestmark = pytest.mark.skipif(layout.PREBUILT.exists(), reason="this is already a bundle")


def test_a_bundle_runs_with_only_python_and_numpy(host, tiny_model, tmp_path):
    built_from = provenance(host).overlay_sha256
    assert built_from
    write_bundle(host, tmp_path / "bundle.tar.xz")
    elsewhere = tmp_path / "another machine"
    elsewhere.mkdir()
    subprocess.run(["tar", "xf", tmp_path / "bundle.tar.xz"], cwd=elsewhere, check=True)
    root = elsewhere / TOP_FOLDER
    (root / "ggml_flashrt/csrc/core/check.h").write_text("// not what the binaries were built from")

    bare = tmp_path / "bare"
    venv.create(bare, symlinks=True)
    packages = bare / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    environment = {
        "PATH": f"{bare / 'bin'}{os.pathsep}{os.defpath}",
        "HOME": str(tmp_path),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
    }

    def run(*command):
        return subprocess.run(command, cwd=root, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert run("./ggml-flashrt", "path", "--stock") == f"{root}/prebuilt/stock\n"
    run("python3", "harness/logit_identity.py", "-m", tiny_model("llama"), "--quick", "--positions", "4", "--json", "r")
    report = json.loads((root / "r").read_text())
    assert report["overlay_sha256"] == built_from
    assert [case["equal_positions"] for case in report["cases"]] == [4] * 4

    assert "green    pins" in run("python3", "qualification/run_qualification.py", "--family", "llama")

    environment["PYTHONPATH"] = "prebuilt/python"
    assert " passed" in run("python3", "-m", "pytest", "-n", "1", "tests/windows/test_kit.py")
