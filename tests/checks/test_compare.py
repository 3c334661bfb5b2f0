import json

import pytest

from ggml_flashrt.checks import preset_model
from ggml_flashrt.host.build import PREBUILT_VARIABLE


@pytest.fixture
def compare(run, tmp_path):
    def run_compare(*arguments, **variables):
        done = run("ggml-flashrt", "compare", "--quick", "--json", tmp_path / "report", *arguments, **variables)
        assert done.returncode in (0, 1), done.stderr
        return done, json.loads((tmp_path / "report").read_text())

    return run_compare


def test_with_no_gpu_there_is_no_speedup(host, compare):
    done, report = compare(CUDA_VISIBLE_DEVICES="", **{PREBUILT_VARIABLE: host.root})
    assert done.returncode == 0
    assert "no window can run" in done.stdout
    assert "tok/s" not in done.stdout
    assert (report["preset"], report["windows_ran"], report["rows"]) == ("flint-tiny", False, [])


@pytest.mark.usefixtures("faulty")
def test_speed_follows_a_passed_identity_check(compare, tiny_model):
    done, report = compare("-m", tiny_model("llama"))
    assert done.returncode == 0
    assert done.stdout.index("qkv=3") < done.stdout.index("2.50x")
    assert {row["speedup"] for row in report["rows"]} == {2.5}


@pytest.mark.usefixtures("faulty")
def test_wrong_logits_get_no_speedup(compare, tiny_model):
    done, report = compare("-m", tiny_model("llama"), PLANT_FAULT="bit")
    assert (done.returncode, report["passed"], report["rows"]) == (1, False, [])
    assert "tok/s" not in done.stdout


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(("free_gb", "name"), [(80, "flint"), (24, "qwen3moe"), (12, "llama"), (0, "flint-tiny")])
def test_the_preset_fits_the_gpu(monkeypatch, free_gb, name):
    roomy = preset_model.shutil.disk_usage("/")._replace(free=10**12)
    monkeypatch.setattr(preset_model.shutil, "disk_usage", lambda _path: roomy)
    assert preset_model.fitting_preset(free_gb * 10**9) == name
