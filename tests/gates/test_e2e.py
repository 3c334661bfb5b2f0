"""The end-to-end gate against real servers, with a golden recorded in this run."""

import shlex
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ggml_flashrt.checks.preset_model import preset_model
from ggml_flashrt.cli.qualify import BINDINGS
from ggml_flashrt.documents import read_document, write_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.bindings import read_bindings
from ggml_flashrt.gates.e2e import EndToEnd, cache_of
from ggml_flashrt.gates.golden import Golden, golden_path
from ggml_flashrt.gates.protocols import Completion, ServerFailure
from ggml_flashrt.host.builds import Builds, Device
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import running_server
from ggml_flashrt.models.inspect import check_model

LLAMA = read_bindings(BINDINGS, ("llama",))["llama"]
FLAGS = shlex.split(LLAMA.e2e.flags)


def llama_gate(rig, path):
    return EndToEnd(rig, check_model(preset_model(LLAMA.preset)), LLAMA.e2e.protocol, FLAGS, path, 600)


@pytest.fixture(scope="module")
def recorded(host, tmp_path_factory):
    path = golden_path(tmp_path_factory.mktemp("goldens"), LLAMA.preset, Rig(host))
    assert list(llama_gate(Rig(host), path).update()) == []
    return path


@pytest.fixture
def golden(recorded, tmp_path):
    shutil.copytree(recorded.parent, tmp_path / "goldens")
    return tmp_path / "goldens" / recorded.name


@pytest.fixture(scope="module")
def url(host):
    flags = ["-m", preset_model(LLAMA.preset), *FLAGS]
    with running_server(host.flashrt, flags, Rig(host).environment(host.flashrt, {})) as server:
        yield server.url


def test_only_update_golden_writes_one_and_each_run_writes_the_same(qualify, recorded, url, tmp_path):
    done = qualify("--url", url)
    assert done.returncode == 2 and "record it with --update-golden" in done.stderr
    assert not (tmp_path / "goldens").exists()
    done = qualify("--update-golden")
    assert done.returncode == 0 and "green    e2e llama" in done.stdout, done.stdout + done.stderr
    assert "green    e2e host patches" in done.stdout
    assert (tmp_path / "goldens" / recorded.name).read_text() == recorded.read_text()


def test_a_running_server_is_green_until_one_bit_of_the_golden_changes(qualify, golden, url):
    assert qualify("--url", f"{url}/").returncode == 0
    document = read_document(golden, "golden", Golden)
    row = document.answers["prefill"].top[7]
    token = list(row)[-1]
    row[token] = float((np.float32(row[token]).view(np.uint32) ^ np.uint32(1)).view(np.float32))
    write_document(golden, "golden", document)
    done = qualify("--url", url)
    assert done.returncode == 1 and "prefill request, step 7" in done.stdout


def test_a_server_that_is_down_is_red(qualify, golden):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = qualify("--url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert done.returncode == 1 and "gave no answer" in done.stdout


def test_a_window_that_fired_for_the_golden_must_fire_again(host, golden):
    document = read_document(golden, "golden", Golden)
    document.fired.append("moeffn")
    write_document(golden, "golden", document)
    assert list(llama_gate(Rig(host), golden).check(None)) == ["moeffn never fired"]


def test_no_golden_is_recorded_on_a_gpu_where_no_window_fires(host, golden, recorded):
    builds = Builds(host.root)
    vars(builds)["devices"] = [Device("CUDA0", "Made-up GPU", 1 << 30)]
    # A real GPU is hidden from the servers, so that no window fires there either.
    gate = llama_gate(Rig(builds, {"CUDA_VISIBLE_DEVICES": ""}), golden)
    assert "qkv never fired" in list(gate.update())
    assert golden.read_text() == recorded.read_text()


@pytest.mark.parametrize(
    ("section", "key"), [("setup", "model_sha256"), ("setup", "server_flags"), ("setup", "cuda"), ("server", "slots")]
)
def test_a_golden_is_never_compared_across_setups(host, golden, url, section, key):
    document = read_document(golden, "golden", Golden)
    getattr(document, section)[key] = "other"
    write_document(golden, "golden", document)
    with pytest.raises(UserError, match=f"is for {key} 'other'"):
        list(llama_gate(Rig(host), golden).check(url))


def test_a_golden_that_is_cut_short_is_refused(host, golden, url):
    lines = golden.read_text().splitlines(keepends=True)
    for kept in (3, 10, len(lines) - 1):
        golden.write_text("".join(lines[:kept]))
        with pytest.raises(UserError, match=rf"{golden.name}, line \d+"):
            list(llama_gate(Rig(host), golden).check(url))


def test_an_interrupted_update_leaves_the_old_golden(host, golden, recorded, monkeypatch):
    def write_half(path, text, **_):
        path.write_bytes(text[: len(text) // 2].encode())
        raise KeyboardInterrupt

    gate = llama_gate(Rig(host), golden)
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(KeyboardInterrupt):
        list(gate.update())
    assert list(golden.parent.iterdir()) == [golden]
    assert golden.read_text() == recorded.read_text()


@pytest.mark.parametrize(("fault", "sign"), [("refit", "long request, step 0"), ("shutdown", "at shutdown")])
def test_a_fault_after_the_first_answers_is_red(host, golden, planted, monkeypatch, fault, sign):
    for name, value in planted(fault).items():
        monkeypatch.setenv(name, value)
    try:
        (problem,) = llama_gate(Rig(host), golden).check(None)
    except ServerFailure as failure:
        problem = str(failure)
    assert sign in problem


def test_a_golden_with_no_long_answer_from_a_build_with_fewer_kernels_still_judges(host, golden, url):
    document = read_document(golden, "golden", Golden)
    del document.answers["long"]
    document.setup["build"] += " | FA_QUANTS = f16-f16"
    document.answers["batch"].tokens[3] += 1
    write_document(golden, "golden", document)
    (problem,) = llama_gate(Rig(host), golden).check(url)
    assert problem.startswith("batch request, step 3")


def test_constant_logits_are_neither_recorded_nor_compared(host, golden, recorded, url, with_zeros):
    gate = llama_gate(Rig(host), golden)
    with pytest.raises(UserError, match="constant logits"):
        list(replace(gate, model=check_model(with_zeros(gate.model.files[0], "output_norm.weight"))).update())
    assert golden.read_text() == recorded.read_text()
    document = read_document(golden, "golden", Golden)
    document.answers["decode"] = Completion([0] * 16, [dict.fromkeys(range(5), -7.6) for _ in range(16)])
    write_document(golden, "golden", document)
    with pytest.raises(UserError, match="constant logits"):
        list(gate.check(url))


def test_a_context_too_small_for_the_long_answer_gets_the_others(host, golden):
    assert list(replace(llama_gate(Rig(host), golden), flags=[*FLAGS, "-c", "256"]).update()) == []
    assert list(read_document(golden, "golden", Golden).answers) == ["decode", "batch", "prefill"]


def test_the_matchers_are_asked_about_the_servers_cache():
    assert cache_of(FLAGS) == KvCache("f16", "f16")
    assert cache_of([*FLAGS, "-ctk", "q4_0", "--cache_type_k", "q8_0", "-ctv", "q4_0"]) == KvCache("q8_0", "q4_0")
