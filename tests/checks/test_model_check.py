"""The self-check of the served model, on builds that claim a GPU and have faults planted in their windows."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.doctor.selfcheck import job, model_check
from ggml_flashrt.doctor.selfcheck.model_record import latest_model_records
from ggml_flashrt.doctor.selfcheck.tuning import STEPS
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Window
from ggml_flashrt.host.rig import DISABLE_ALL, INVARIANT, MMA_PREFILL, OFF_LIST, OVER_FP4, Rig
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.metadata import encode
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize
from ggml_flashrt.models.writer import write_gguf
from ggml_flashrt.serving.self_check import model_switches

SMALL = replace(PRESETS["llama-tiny"], layers=2, width=128, heads=2, kv_heads=1, head_width=64, ffn_width=128)
WINDOWS = [Window(name, "reordered" if "_" in name else "exact", 1, "") for name in ("qkv", "oproj", "b_qkv", "p_qkv")]
SLOW = {"PLANT_FAULT": "slow", "PLANT_WINDOW": "B_QKV"}  # above 8 tokens
TIMED = {OVER_FP4: "1", MMA_PREFILL: "1"}
CHECKING = "Checking and timing the windows"


@pytest.fixture
def model(tmp_path):
    synthesize(SMALL, tmp_path / "small.gguf")
    return tmp_path / "small.gguf"


@pytest.fixture
def guard(planted, model, monkeypatch, capfd):
    """A function that gives the switches and notices for a model. For speed it times two ranges."""
    monkeypatch.setattr(model_check, "STEPS", [step for step in STEPS if step.span in ("9-32", "129-")])
    monkeypatch.setattr(job, "SAMPLE_DEPTH", 64)
    monkeypatch.setattr(Rig, "windows", WINDOWS)  # the probe would bring stock's ggml into this process

    def run_guard(settings=None, failed=None, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            switches = model_switches(Builds(planted.root), check_model(model), settings or {}, failed or {})
            return switches, capfd.readouterr().err

    return run_guard


def test_serve_turns_a_slow_window_off_for_its_ranges_and_doctor_shows_it(planted, run, write_program, model):
    write_program(planted.flashrt / "llama-server", "print(json.dumps(dict(os.environ)))")
    entries = "b_qkv:33-128@0,b_qkv:9-32@0"
    for first in (True, False):
        done = run("ggml-flashrt", "serve", "-m", model, "-ctk", "q8_0", "--port", 0, **SLOW)
        server = json.loads(done.stdout)
        assert (server[OFF_LIST], server[OVER_FP4], CHECKING in done.stderr) == (entries, "1", first), done.stderr
        assert "for 9 to 32 tokens on Made-up GPU, turned off b_qkv, which took" in done.stderr
    assert OFF_LIST not in json.loads(run("ggml-flashrt", "serve", "-m", model, "--port", 0, "--no-self-check").stdout)
    done = run("ggml-flashrt", "env", "-m", model, "-ctk", "q8_0", **{OFF_LIST: "attn"})
    assert (done.stdout, CHECKING in done.stderr) == (
        f"{OFF_LIST}=attn,{entries}\n{OVER_FP4}=1\n{MMA_PREFILL}=1\n",
        False,
    )
    shown = run("ggml-flashrt", "doctor").stdout
    assert "model check    small.gguf with a cache of q8_0 and f16 on Made-up GPU" in shown
    timed = [line for line in shown.splitlines() if line.startswith("timed")]
    assert ["turned off b_qkv" in line for line in timed] == [False, False, False, True, True, False]
    assert "1 token: " in timed[0] and "129 tokens and more: " in timed[-1]


def test_a_healthy_build_keeps_all_and_only_another_model_or_cache_is_checked_again(guard, model, tmp_path):
    switches, said = guard()
    assert switches == TIMED and CHECKING in said
    assert latest_model_records()[0].passed == [window.name for window in WINDOWS]
    synthesize(replace(SMALL, seed=1), model)
    assert guard(PLANT_FREE_MIB="100") == (switches, "")
    assert "100 MiB free" in guard({"--cache-type-v": "q8_0"}, PLANT_FREE_MIB="100")[1]
    assert "100 MiB free" in guard(failed={"GGML_FLASHRT_NO_QKV": "1"}, PLANT_FREE_MIB="100")[1]
    (path,) = tmp_path.glob("a cache/self-check/models/*")
    text = path.read_text()
    path.write_text(text.replace("version: 1", "version: 2"))
    assert "100 MiB free" in guard(PLANT_FREE_MIB="100")[1] and latest_model_records() == []
    path.write_text(text)
    synthesize(replace(SMALL, ffn_width=256), model)
    assert "100 MiB free" in guard(PLANT_FREE_MIB="100")[1]


@pytest.mark.parametrize(("fault", "window"), [("bit", "OPROJ"), ("nan", "B_QKV")])
def test_a_window_that_is_wrong_on_the_served_model_is_off(guard, fault, window):
    switches, said = guard(PLANT_FAULT=fault, PLANT_WINDOW=window)
    assert switches == {f"GGML_FLASHRT_NO_{window}": "1"} | TIMED
    assert f"turned off {window.lower()}, because" in said
    assert guard()[0] == switches


def test_each_kind_of_gpu_is_timed_once_and_gets_its_own_entries(guard, planted, write_program):
    names = ["Big (dev p0/v0)", "Small (dev p1/v0)", "Small (dev p2/v0)", "Big (dev p0/v1)", "Small (dev p1/v1)"]
    lines = "".join(f"  CUDA{index}: {name} (9000 MiB, 8000 MiB free)\n" for index, name in enumerate(names))
    write_program(planted.stock / "llama-bench", f"print({lines!r})")
    switches, _said = guard(**SLOW, PLANT_GPU="5", CUDA_VISIBLE_DEVICES="7,5,3")
    assert switches[OFF_LIST] == "b_qkv:9-32@1,b_qkv:9-32@2"
    assert sorted(record.key.setup.gpus for record in latest_model_records()) == [["Big"], ["Small"]]


def test_prefill_on_mma_sync_is_tried_off_hopper_unless_the_user_forbids_it(guard, monkeypatch):
    assert guard()[0] == TIMED and f"{MMA_PREFILL}=1" in latest_model_records()[0].key.setup.switches
    assert guard(**{MMA_PREFILL: "0"})[0] == TIMED | {MMA_PREFILL: "0"}
    monkeypatch.setattr(model_check, "only_hoppers", lambda: True)
    assert guard()[0] == {OVER_FP4: "1"}


def test_the_invariant_level_keeps_a_slow_window(guard):
    assert guard(**SLOW, **{INVARIANT: "1"})[0] == TIMED
    assert [timed.span for timed in latest_model_records()[0].timed] == ["129-"]


def test_out_of_time_nothing_is_off_and_native_fp4_keeps_its_place(guard, monkeypatch):
    monkeypatch.setattr(model_check, "TIMING_SECONDS", -1)
    assert guard(**SLOW)[0] == {}
    assert latest_model_records()[0].not_timed == ["129-", "9-32"]


def test_a_timing_that_crashes_costs_no_window_and_is_not_tried_again(guard):
    switches, said = guard(PLANT_FAULT="timing-crash", PLANT_WINDOW="QKV")
    assert switches == {} and "because the timing crashed" in said
    assert guard() == ({}, "") and len(latest_model_records()[0].passed) == len(WINDOWS)


def test_a_sample_that_stock_cannot_load_costs_no_window(guard, model):
    whole = check_model(model)
    data = [tensor.read() for tensor in whole.tensors]
    write_gguf(model, whole.metadata | {"llama.embedding_length": encode(256)}, whole.tensors, data)
    switches, said = guard()
    assert switches == {} and "because stock llama.cpp crashed" in said


def test_a_run_that_is_short_of_memory_is_not_remembered(guard):
    switches, said = guard(PLANT_FAULT="starved", PLANT_WINDOW="QKV")
    assert (switches, latest_model_records()) == ({}, []) and "runs again at the next start" in said


@pytest.mark.parametrize("part", ["make_key", "Sample", "turn_off", "installed_gpus"])
def test_no_error_stops_the_server(guard, monkeypatch, part):
    monkeypatch.setattr(model_check, part, lambda *_: 1 / 0)
    switches, said = guard(PLANT_FREE_MIB="100")
    assert switches == {} and "could not run to its end" in said


def test_nothing_runs_with_flashrt_disabled_or_a_cache_that_does_not_exist(guard):
    assert guard(failed={DISABLE_ALL: "1"}) == guard({"--cache-type-k": "q7"}) == ({}, "")


@pytest.mark.gpu
@pytest.mark.alone
def test_a_slow_window_of_the_real_overlay_is_turned_off(host, tiny_model, tmp_path, monkeypatch, compile_library):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "a cache"))
    monkeypatch.setenv("LD_PRELOAD", str(compile_library(Path(__file__).with_name("slow_window.c"), tmp_path / "s.so")))
    monkeypatch.setenv("PLANT_SLOW", "b_moeffn")
    switches = model_switches(host, check_model(tiny_model("qwen35-35b")), {"--cache-type-k": "q8_0"}, {})
    (record,) = latest_model_records()
    assert (record.failed, record.gaps) == ({}, []) and {"recurrent", "b_moeffn", "b_attn"} <= set(record.passed)
    entries = {entry for entry in switches[OFF_LIST].split(",") if entry.startswith(("b_moeffn:", "all:"))}
    assert entries == {f"b_moeffn:{span}@0" for span in ("2-4", "5-8", "9-32", "33-128")}, record
