"""The identity check end to end, on real builds with planted faults."""

import json
import shutil
from dataclasses import replace

import pytest

from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.checks.identity.cases import CASES
from ggml_flashrt.checks.identity.job import Job
from ggml_flashrt.checks.identity.worker import trace_case
from ggml_flashrt.host.binding import load_model
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import check_model


def fired(windows):
    return "".join(f"frt-stats {window} fired=3\n" for window in windows.split())


@pytest.fixture
def identity(run, tiny_model, tmp_path):
    """Runs a short check of the tiny llama. Returns the process and the reported cases."""

    def check(*arguments, **variables):
        report = tmp_path / "report.json"
        common = ("-m", tiny_model("llama"), "--case", "decode", "--positions", 8, "--json", report)
        done = run("logit_identity.py", *common, *arguments, **variables)
        assert done.returncode in (0, 1), done.stderr
        written = json.loads(report.read_text())
        assert (written["version"], written["passed"]) == (1, done.returncode == 0)
        return done, written["cases"]

    return check


@pytest.mark.usefixtures("host")
def test_every_case_runs_on_the_real_builds(identity):
    chosen = [word for name in CASES for word in ("--case", name)]
    done, cases = identity(*chosen, "--depth", 3)
    assert done.returncode == 0, done.stdout
    assert {case["case"]["name"]: case["equal_positions"] for case in cases} == dict.fromkeys(CASES, 8)


@pytest.mark.usefixtures("host")
def test_recurrent_models_run_with_several_sequences_and_with_drafts(run, tiny_model):
    models = ("-m", tiny_model("qwen35-27b"), "-m", tiny_model("nemotron-30b"))
    done = run("logit_identity.py", *models, "--suite", "served", "--positions", 18, "-ctk", "q8_0", "-ctv", "q8_0")
    assert (done.returncode, done.stdout.count("18 of 18")) == (0, 4), done.stdout + done.stderr


@pytest.mark.parametrize("family", ["llama", "qwen35-27b"])
def test_a_rejected_draft_leaves_no_trace(host, llama, tiny_model, family):
    """With two of every four tokens taken back, what stood in their places changes no later row."""
    case = replace(CASES["drafts"], positions=8)
    with load_model(llama, tiny_model(family)) as model:
        traces = []
        for tokens in ([1, 400, 401, 402, 403, 404, 405, 406], [1, 400, 501, 502, 403, 404, 405, 406]):
            model.tokenize = lambda _text, tokens=tokens: tokens
            traces.append(trace_case(model, Probe(host.probe), Job(tiny_model(family), (case,)), case, "").hashes)
    assert [ours == theirs for ours, theirs in zip(*traces, strict=True)] == [True] * 2 + [False] * 2 + [True] * 4


def test_prefill_and_long_decode_read_code():
    assert {case.suite for case in CASES.values() if case.code} == {"deep", "long", "prefill"}


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("zeroed", ["output_norm.weight", "the tail"])
@pytest.mark.parametrize("command", ["logit-identity --case decode --positions 1", "compare --quick"])
def test_a_model_with_zeros_for_weights_is_refused(run, tiny_model, tmp_path, command, zeroed):
    data = bytearray(tiny_model("llama").read_bytes())
    norm = next(tensor for tensor in check_model(tiny_model("llama")).tensors if tensor.name == "output_norm.weight")
    size = norm.nbytes if zeroed == norm.name else len(data) - norm.offset
    data[norm.offset : norm.offset + size] = bytes(size)
    (tmp_path / "zeros.gguf").write_bytes(data)
    done = run("ggml-flashrt", *command.split(), "-m", tmp_path / "zeros.gguf")
    assert (done.returncode, "PASSED" in done.stdout) == (2, False)
    assert "show nothing" in done.stderr.splitlines()[-1]


@pytest.mark.usefixtures("faulty")
class TestPlantedFaults:
    @pytest.mark.parametrize("free_mib", [100, 80_000], ids=["serial", "side by side"])
    def test_no_fault_passes(self, identity, free_mib):
        done, (decode, small) = identity("--case", "small-ub4", PLANT_FREE_MIB=free_mib)
        assert done.returncode == 0
        assert decode["fired"] == dict.fromkeys(decode["expected"], 3) == small["fired"]
        assert small["expected"] == ["rows"]

    def test_one_bit_is_found_measured_and_blamed(self, identity):
        done, (case,) = identity("--bisect", "--depth", 20, PLANT_FAULT="bit", PLANT_CURE="GGML_FLASHRT_NO_OPROJ")
        assert done.returncode == 1
        assert (case["first_mismatch"], case["equal_positions"]) == (25, 7)
        assert case["difference"]["logits"] == 1
        assert 0 < case["difference"]["largest"] < 1e-5
        assert "blames window oproj" in done.stdout

    def test_a_fault_outside_the_windows_blames_none(self, identity):
        _, (case,) = identity("--bisect", PLANT_FAULT="bit", PLANT_CURE="GGML_CUDA_FLASHRT_DISABLE")
        assert "host patches" in case["culprit"]

    def test_nan_fails_even_when_both_builds_have_it(self, identity, faulty):
        (faulty.stock / "libllama.so").unlink()
        shutil.copy(faulty.flashrt / "libllama.so", faulty.stock)
        done, (case,) = identity(PLANT_FAULT="nan")
        assert (done.returncode, case["equal_positions"]) == (1, 8)
        assert "FlashRT has a non-finite logit at position 5" in case["problems"]
        assert "windows fired in the stock build, so it is not stock" in case["problems"]

    def test_a_silent_window_fails(self, identity):
        done, (case,) = identity(PLANT_STATS="frt-stats qkv fired=1\nfrt-stats oproj fired=0\n")
        assert done.returncode == 1
        assert case["problems"] == ["expected windows did not fire: qkrope, oproj, denseffn, matvec, rows, lmhead"]

    def test_a_window_that_the_gpu_declines_with_a_reason_is_shown_and_not_counted(self, identity):
        declined = "frt-decline qkv at norm-0: an output overwrites an operand\n"
        done, (case,) = identity(PLANT_STATS=fired("oproj denseffn matvec rows lmhead") + declined)
        assert (done.returncode, list(case["declined"])) == (0, ["qkv", "qkrope"])
        assert "qkv declined on this GPU: an output overwrites an operand" in done.stdout
        # Of the tiny llama's matrices, in units of 512 x 512.
        assert case["weight_share"] == pytest.approx(1 - 3 * 3 / (3 * (3 + 2 + 10.5) + 4))

    def test_a_decline_does_not_excuse_a_window_that_the_user_expects(self, identity):
        done, _ = identity("--expect", "qkv", PLANT_STATS="frt-decline qkv at norm-0: a reason\n")
        assert "did not fire: qkv" in done.stdout

    def test_a_cut_between_two_gpus_may_spoil_a_window_that_occurs_once(self, identity):
        _, (case,) = identity(PLANT_SECOND_GPU=1, PLANT_STATS=fired("qkv qkrope oproj"))
        assert case["problems"] == ["expected windows did not fire: denseffn"]

    def test_nothing_is_promised_where_the_host_runs_no_overlay(self, identity):
        done, (case,) = identity("--set", "GGML_CUDA_DISABLE_FUSION=1", PLANT_STATS="")
        assert (done.returncode, case["expected"], case["weight_share"]) == (0, [], 0)

    def test_experts_that_quantize_their_input_again_fail(self, identity, tiny_model):
        stats = fired("qkv qkrope oproj matvec denseffn rows lmhead router") + "frt-stats moeffn fired=3 act_q8={}\n"
        for taken in (0, 1):
            done, (_, case) = identity("-m", tiny_model("qwen3moe"), PLANT_STATS=stats.format(taken))
            assert (done.returncode, "act_q8=0" in "".join(case["problems"])) == (1 - taken, not taken)

    @pytest.mark.parametrize(
        ("words", "cause"),
        [
            ("--case small-ub4 --expect qkv,bogus", "no window named bogus"),
            ("--case decode --expect b_qkv", "no window named b_qkv at the exact level"),
            ("--case small-ub4 --expect qkv", "--expect is for cases of one token"),
        ],
    )
    def test_no_expectation_is_dropped(self, run, tiny_model, words, cause):
        done = run("logit_identity.py", "-m", tiny_model("llama"), *words.split())
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr

    def test_logits_that_ignore_the_text_show_nothing(self, run, tiny_model, faulty):
        (faulty.stock / "libllama.so").unlink()
        shutil.copy(faulty.flashrt / "libllama.so", faulty.stock)
        words = ("-m", tiny_model("llama"), "--case", "decode", "--positions", 8)
        done = run("logit_identity.py", *words, PLANT_FAULT="stuck")
        assert done.returncode == 2
        assert "gives constant logits" in done.stderr

    def test_a_crash_fails_its_case_and_those_after_it(self, identity):
        done, (crashed, later) = identity("--case", "small-ub4", PLANT_FAULT="crash")
        assert done.returncode == 1
        assert "CUDA error: planted" in crashed["problems"][0]
        assert "not run" in later["problems"][0]

    def test_a_switch_in_the_environment_cannot_hide_a_fault(self, identity):
        switch = "GGML_FLASHRT_NO_QKV"
        done, _ = identity(PLANT_FAULT="bit", PLANT_CURE=switch, **{switch: 1})
        assert done.returncode == 1
        assert f"Ignoring {switch}" in done.stderr

    def test_a_switch_set_on_purpose_is_used_and_shown(self, identity):
        switch = "GGML_FLASHRT_NO_QKV"
        done, (case,) = identity("--set", f"{switch}=1", PLANT_FAULT="bit", PLANT_CURE=switch)
        assert done.returncode == 0
        assert "qkv" not in case["expected"]
        assert f"{switch}=1" in done.stdout

    def test_the_users_text_is_what_is_read(self, identity, tmp_path):
        (tmp_path / "text").write_text("Hi.")
        assert identity("-f", tmp_path / "text")[1][0]["tokens_hash"] != identity()[1][0]["tokens_hash"]


def test_a_cut_preset_is_compared_at_a_depth(run, host, tmp_path):
    words = "--preset qwen35-27b-tiny --layers 2 --case decode --positions 3 --depth 40 -ctk bf16 -ctv q4_0"
    places = {CACHE_VARIABLE: tmp_path, PREBUILT_VARIABLE: host.root}
    done = run("logit_identity.py", *words.split(), "--json", tmp_path / "r", **places)
    assert done.returncode == 0, done.stderr
    (case,) = json.loads((tmp_path / "r").read_text())["cases"]
    assert (case["equal_positions"], case["case"]["depth"], case["model"][:15]) == (3, 40, "qwen35-27b-tiny")
    done = run("logit_identity.py", **places)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "--preset" in done.stderr
