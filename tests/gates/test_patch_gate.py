"""The e2e gate of the host patches, with faults planted in the real server."""

import os

import pytest

from ggml_flashrt import layout
from ggml_flashrt.gates import patch_gate
from ggml_flashrt.gates.patch_gate import SERVERS, check_patches, unreached
from ggml_flashrt.host.rig import DISABLE_ALL, Rig


def test_every_patch_has_a_request(tmp_path, monkeypatch):
    assert unreached(has_gpu=True) == [], "add a request that reaches it to gates/patch_requests.py"
    assert "0009" in unreached(has_gpu=False)
    (tmp_path / "0099-new.patch").touch()
    monkeypatch.setattr(layout, "PATCHES", tmp_path)
    assert unreached(has_gpu=True) == ["0099"]


def test_the_servers_for_a_gpu_run_anywhere(host, monkeypatch):
    monkeypatch.setattr(patch_gate, "SERVERS", patch_gate.GPU_SERVERS)
    assert list(check_patches(Rig(host), 600)) == []


def test_without_its_patch_a_rollback_of_several_slots_is_red(host, monkeypatch):
    monkeypatch.setattr(patch_gate, "SERVERS", {})
    monkeypatch.setattr(patch_gate, "GPU_SERVERS", {})
    (problem,) = check_patches(Rig(host, {DISABLE_ALL: "1"}), 600)
    assert "failed to remove sequence" in problem


def test_a_command_that_misses_the_first_prompt_is_red(host, monkeypatch, tmp_path, write_program):
    for servers in ("SERVERS", "GPU_SERVERS", "OWN_SERVERS"):
        monkeypatch.setattr(patch_gate, servers, {})
    write_program(tmp_path / "cat", "print(*sys.stdin.read().split()[1:])")
    (problem,) = check_patches(Rig(host, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}), 600)
    assert problem.endswith("the command did not get the first prompt; see patch 0026")


@pytest.mark.parametrize(
    ("fault", "signs"),
    [
        ("refit", ["'growing cache'"]),
        ("sampler", ["'default'", "Aborted"]),
        ("state", ["'resumed' is answered otherwise"]),
        ("shutdown", ["at shutdown, the flashrt server", "Segmentation fault"]),
    ],
)
def test_a_fault_in_a_patch_is_red(host, planted, monkeypatch, fault, signs):
    monkeypatch.setattr(patch_gate, "SERVERS", dict([list(SERVERS.items())[-1]]))
    monkeypatch.setattr(patch_gate, "OWN_SERVERS", {})
    problem, *_ = check_patches(Rig(host, planted(fault)), 600)
    assert all(sign in problem for sign in signs), problem
