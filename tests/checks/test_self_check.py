"""The self-check of `serve` and `doctor`, on builds that claim a GPU and have faults planted in their windows."""

import json
import os

import pytest
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.checks.identity.promise import match_apart
from ggml_flashrt.doctor.selfcheck import attempt, blame, check, job
from ggml_flashrt.doctor.selfcheck.blame import EVERYTHING, Search
from ggml_flashrt.doctor.selfcheck.check import checked_switches, guard_switches
from ggml_flashrt.doctor.selfcheck.outcome import CouldNotRun, Outcome
from ggml_flashrt.doctor.selfcheck.record import latest_record
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import H100
from ggml_flashrt.host.probe import Window
from ggml_flashrt.host.rig import DISABLE_ALL, Rig
from ggml_flashrt.models.layout import model_weights
from ggml_flashrt.models.synth import synthesize

SHOW_SWITCHES = "print(json.dumps([name for name in os.environ if 'FLASHRT_NO' in name or 'FLASHRT_DIS' in name]))"
CHECKING = "Checking the windows"
NOT_RUN = "could not run to its end"
LEVELS = {"qkv": "exact", "oproj": "exact", "matvec": "exact", "b_qkv": "reordered", "p_qkv": "reordered"}
WINDOWS = [Window(name, level, 1, "") for name, level in LEVELS.items()]


@pytest.fixture
def builds(planted, write_program):
    """With a server that prints its switches."""
    write_program(planted.flashrt / "llama-server", SHOW_SWITCHES)
    return planted


@pytest.fixture
def guard(builds, monkeypatch, capfd):
    """A function that gives `serve`'s switches and notices. For speed it knows one model and five windows."""
    monkeypatch.setattr(attempt, "SUBJECTS", (job.Subject("qwen3moe-tiny"),))
    monkeypatch.setattr(Rig, "windows", WINDOWS)  # the probe would bring stock's ggml into this process

    def run_guard(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return list(guard_switches(Builds(builds.root))), capfd.readouterr().err

    return run_guard


def test_serve_checks_once_and_doctor_shows_the_result(builds, run):
    def serve(*words):
        done = run("ggml-flashrt", "serve", "--port", 0, *words, **fault)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    fault = {"PLANT_FAULT": "bad", "PLANT_WINDOW": "B_QKV"}
    switches, said = serve("--no-self-check")
    assert switches == [] and "Self-check" not in said
    assert "none is remembered" in run("ggml-flashrt", "doctor").stdout
    for first in (True, False):
        switches, said = serve()
        assert switches == ["GGML_FLASHRT_NO_B_QKV"]
        assert "turned off b_qkv, because a run had 3 bad values against doubles in stage product." in said
        assert (CHECKING in said) == first and "; turned off: b_qkv." in said
    assert serve("--no-self-check")[0] == []
    done = run("ggml-flashrt", "env")
    assert (done.returncode, done.stdout, CHECKING in done.stderr) == (0, "GGML_FLASHRT_NO_B_QKV=1\n", False)
    shown = run("ggml-flashrt", "doctor").stdout
    assert "self-check     Made-up GPU, driver" in shown
    assert "passed         qkv oproj p_qkv\nturned off     b_qkv, because" in shown


def test_env_fails_where_the_check_cannot_run(builds, run, write_program):
    done = run("ggml-flashrt", "env", PLANT_FREE_MIB=500)
    assert (done.returncode, done.stdout) == (2, "") and "only 500 MiB free" in done.stderr
    write_program(builds.stock / "llama-bench", "")
    done = run("ggml-flashrt", "env")
    assert (done.returncode, done.stdout) == (2, "") and "did not run" in done.stderr


def test_env_adds_the_ubatch_for_experts_on_hopper(gpu, builds, run, tiny_model):
    done = run("ggml-flashrt", "env", "-m", tiny_model("flint"), **{DISABLE_ALL: 1})
    assert done.stdout == f"{DISABLE_ALL}=1\nLLAMA_ARG_UBATCH=2048\n"


def test_doctor_checks_anew_and_its_status_is_the_verdict(builds, run):
    done = run("ggml-flashrt", "doctor", "--self-check", PLANT_FREE_MIB=500)
    assert done.returncode == 2 and "only 500 MiB free" in done.stderr
    fault = {"PLANT_FAULT": "crash", "PLANT_WINDOW": "PATCHES"}
    done = run("ggml-flashrt", "doctor", "--self-check", **fault)
    assert done.returncode == 1 and "turned off     everything, because a run crashed" in done.stdout


@pytest.mark.parametrize(
    ("fault", "window", "reason"),
    [
        ("bit", "OPROJ", "gave other logits than stock on qwen3moe-tiny"),
        ("hang", "QKV", "hung for 30 s"),
        ("crash", "P_QKV", "crashed: CUDA error: planted (signal 6"),
        ("nan", "B_QKV", "gave a logit that is not finite"),
        ("unchecked-bit", "B_QKV", "gave other logits without the host reference"),
    ],
)
def test_the_faulty_window_and_no_other_is_turned_off(guard, fault, window, reason):
    switches, said = guard(PLANT_FAULT=fault, PLANT_WINDOW=window)
    assert switches == [f"GGML_FLASHRT_NO_{window}"]
    assert f"turned off {window.lower()}, because a run {reason}" in said
    record = latest_record()
    assert {*record.passed, window.lower()} == {"qkv", "oproj", "b_qkv", "p_qkv"}
    assert (len(record.passed), record.not_checked) == (3, ["matvec"])


@pytest.mark.parametrize(
    ("fault", "window", "reason"),
    [
        ("starved", "QKV", "out of memory"),
        ("no-scratch", "QKV", "no GPU memory for scratch"),
        ("killed", "QKV", "ended by SIGKILL"),
        ("garbled", "B_QKV", "cannot read the line"),
        ("crash", "HOST", "even with FlashRT disabled"),
    ],
)
def test_a_check_that_could_not_run_turns_nothing_off_and_is_not_remembered(guard, fault, window, reason):
    switches, said = guard(PLANT_FAULT=fault, PLANT_WINDOW=window)
    assert (switches, latest_record()) == ([], None)
    assert NOT_RUN in said and reason in said and "passed" not in said


def test_a_stock_build_that_fails_blames_no_window(guard, builds):
    (builds.stock / "libllama.so").unlink()
    (builds.stock / "libllama.so").symlink_to(builds.flashrt / "libllama.so")
    switches, said = guard(PLANT_FAULT="crash", PLANT_WINDOW="QKV")
    assert (switches, latest_record()) == ([], None)
    assert "stock llama.cpp crashed" in said


class TestMemory:
    """With a made-up bench on which qkv fails, so that no model runs."""

    @pytest.fixture(autouse=True)
    def quick_bench(self, monkeypatch):
        class Bench:
            def __init__(self, rig, _folder):
                self.attempt = lambda level, switches: failing("qkv")(level, [*switches, *rig.settings])

        monkeypatch.setattr(attempt, "Bench", Bench)

    def test_another_gpu_build_or_switch_is_checked_again(self, guard, builds):
        assert [CHECKING in guard()[1] for _ in range(2)] == [True, False]
        assert guard(GGML_FLASHRT_NO_QKV="1")[0] == []
        assert CHECKING not in guard(GGML_FLASHRT_NO_QKV="0")[1]
        os.utime(builds.flashrt / "libllama.so", (1, 1))
        assert CHECKING in guard()[1]
        lister = builds.stock / "llama-bench"
        lister.write_text(lister.read_text().replace("Made-up", "Another"))
        assert CHECKING in guard()[1]

    @pytest.mark.parametrize(
        ("old", "new", "again"),
        [("\n", "\r\n", False), ("version: 1", "version: 2", True), ("oproj", "other", True), ("failed", "\0", True)],
    )
    def test_a_damaged_record_is_replaced(self, guard, tmp_path, old, new, again):
        guard()
        (path,) = tmp_path.glob("a cache/self-check/*")
        path.write_text(path.read_text().replace(old, new), encoding="utf-8-sig")
        switches, said = guard()
        assert (switches, CHECKING in said) == (["GGML_FLASHRT_NO_QKV"], again)
        assert list(latest_record().failed) == ["qkv"]

    def test_a_result_that_cannot_be_saved_still_counts(self, guard, tmp_path):
        (tmp_path / "a cache").mkdir()
        (tmp_path / "a cache" / "self-check").touch()
        switches, said = guard()
        assert switches == ["GGML_FLASHRT_NO_QKV"] and "not remembered" in said

    def test_a_record_holds_while_the_gpu_is_full(self, guard):
        assert "only 100 MiB free" in guard(PLANT_FREE_MIB="100")[1]
        guard()
        assert guard(PLANT_FREE_MIB="100")[0] == ["GGML_FLASHRT_NO_QKV"]

    @pytest.mark.parametrize(("name", "value"), [("GGML_CUDA_PDL", "0"), ("GGML_FLASHRT_MMA_PREFILL", "1")])
    def test_env_repeats_the_users_switches_that_the_check_ran_with(self, guard, builds, monkeypatch, name, value):
        monkeypatch.setenv(name, value)
        assert checked_switches(builds) == {name: value, "GGML_FLASHRT_NO_QKV": "1"}

    def test_nothing_is_checked_with_flashrt_disabled(self, guard):
        assert guard(**{DISABLE_ALL: "1"}) == ([], "")

    @pytest.mark.parametrize("part", ["make_key", "recall", "Bench", "make_record"])
    def test_no_error_in_the_check_stops_the_server(self, guard, monkeypatch, part):
        monkeypatch.setattr(attempt if part == "Bench" else check, part, lambda *_: 1 / 0)
        switches, said = guard()
        assert switches == (["GGML_FLASHRT_NO_QKV"] if part == "make_record" else [])
        assert NOT_RUN in said and latest_record() is None


def failing(*faulty):
    """An attempt in which the named windows fail while they run. `matvec` runs only on what `qkv` leaves."""

    def attempt_level(level, switches):
        off = set(switches)
        on = {window.name for window in WINDOWS if window.level == level and not off & {window.switch, DISABLE_ALL}}
        on -= {"matvec"} if "qkv" in on else set()
        return Outcome("failed") if on & set(faulty) else Outcome(checked=on)

    return attempt_level


@pytest.mark.parametrize(
    ("faulty", "passed"),
    [
        ((), ["qkv", "oproj", "b_qkv", "p_qkv"]),
        (("qkv", "matvec"), ["oproj", "b_qkv", "p_qkv"]),
        (("qkv", "oproj", "p_qkv"), ["matvec", "b_qkv"]),
    ],
)
def test_every_fault_is_found_with_those_that_another_hid(faulty, passed):
    search = Search(WINDOWS)
    search.run(failing(*faulty))
    assert (sorted(search.verdict.failed), search.verdict.passed) == (sorted(faulty), passed)


def test_a_fault_that_does_not_come_back_turns_everything_off_and_is_no_result():
    outcomes, search = iter([Outcome("crashed")]), Search(WINDOWS)
    with pytest.raises(CouldNotRun, match="did not come back"):
        search.run(lambda _level, _switches: next(outcomes, Outcome()))
    assert list(search.verdict.failed) == [EVERYTHING] and search.verdict.switches(WINDOWS) == [DISABLE_ALL]


def test_with_no_time_left_the_whole_level_is_turned_off(monkeypatch):
    monkeypatch.setattr(blame, "SEARCH_SECONDS", -1)
    search = Search(WINDOWS)
    search.run(failing("p_qkv"))
    assert (list(search.verdict.failed), search.verdict.passed) == (["b_qkv", "p_qkv"], ["qkv", "oproj"])


def test_a_check_in_which_no_window_fired_has_not_passed():
    with pytest.raises(CouldNotRun, match="no window fired"):
        Search(WINDOWS).run(lambda _level, _switches: Outcome())


def test_the_subjects_have_every_format_of_the_published_files():
    def formats(presets):
        return {weight.type for preset in presets for weight in model_weights(preset) if weight.role == "matrix"}

    assert formats(job.MODELS[subject.preset] for subject in job.SUBJECTS) >= formats(job.MODELS.values())


def test_the_subjects_reach_every_window_that_is_on_by_default(host, tmp_path):
    def reached(subject, switches, batches):
        synthesize(job.MODELS[subject.preset], tmp_path / "model.gguf")
        switches = switches | dict.fromkeys(subject.switches, "1")
        matchings = match_apart(Rig(host), tmp_path / "model.gguf", H100, batches, switches, subject.cache)
        return [match for matching in matchings for match in matching.matches]

    usual = [(1, 1), *((count * each, count) for batches in job.TRIALS for count, each in batches)]
    exact_prefill = (attempt.LEVEL_SWITCHES["exact"], [(job.PREFILL_TOKENS, 1)])
    matches = [
        match for each in job.SUBJECTS for match in reached(each, *(exact_prefill if each.prefill else ({}, usual)))
    ]
    default = {window.name for window in Rig(host).windows if window.level != "approximate"}
    assert {match.window for match in matches} == default
    assert {match.plan["kind"] for match in matches if match.window == "recurrent"} == {"delta_net", "mamba"}
    for window in ("attn", "b_attn"):
        plans = [match.plan for match in matches if match.window == window]
        assert {plan["head_size"] for plan in plans} == {64, 128, 256, 512}
        assert {Type(plan["k"]["type"]).name for plan in plans} == {"F16", "BF16", "Q8_0", "Q4_0"}
        assert any(plan["queries"] > 1 for plan in plans) == (window == "b_attn")


@pytest.mark.gpu
def test_every_window_passes_on_this_gpu(run):
    done = run("ggml-flashrt", "doctor", "--self-check")
    assert done.returncode == 0, done.stdout + done.stderr
    wide = ("qkv", "attn", "moeffn", "recurrent")
    assert {"rows", *wide, *(f"b_{name}" for name in wide)} <= set(latest_record().passed)
