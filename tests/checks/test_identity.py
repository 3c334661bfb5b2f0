"""The identity check end to end, on real builds with planted faults."""

import json
import shutil

import pytest

from ggml_flashrt.checks.identity.cases import CASES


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


@pytest.mark.usefixtures("faulty")
class TestPlantedFaults:
    @pytest.mark.parametrize("free_mib", [100, 80_000], ids=["serial", "side by side"])
    def test_no_fault_passes(self, identity, free_mib):
        done, (decode, small) = identity("--case", "small-ub4", PLANT_FREE_MIB=free_mib)
        assert done.returncode == 0
        assert decode["fired"] == dict.fromkeys(decode["expected"], 3) == small["fired"]
        assert small["expected"] == []
        assert done.stdout.count("pass (fallback)") == 1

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
        assert case["problems"] == ["expected windows did not fire: qkrope, oproj, denseffn, lmhead"]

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
