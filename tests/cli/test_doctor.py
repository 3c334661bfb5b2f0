import shutil
from dataclasses import replace

import pytest

from ggml_flashrt import layout
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.tools import prepend_path
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize

DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int * count) { *count = 1; return 0; }
int cuDeviceGet(int * device, int ordinal) { return 0; }
int cuDeviceGetAttribute(int * value, int key, int device) {
    *value = key == 75 ? MAJOR : key == 16 ? 170 : key == 97 ? 101376 : 0;
    return 0;
}
"""


@pytest.fixture
def doctor(run, host):
    """A function that runs the command on the tests' builds, with any real GPU hidden."""

    def run_doctor(*arguments, **variables):
        variables |= {PREBUILT_VARIABLE: host.root, "CUDA_VISIBLE_DEVICES": ""}
        return run("ggml-flashrt", "doctor", *arguments, **variables)

    return run_doctor


def batches(done):
    """The part of the report for 1, 8 and 512 tokens."""
    assert done.returncode == 0, done.stderr
    one, eight, many = (part for part in done.stdout.split("\n\n") if "\nwindows " in part)
    assert [part.split()[0] for part in (one, eight, many)] == ["1", "8", "512"]
    return one, eight, many


def test_it_lists_the_windows_of_each_batch_on_a_made_up_h100(doctor, tiny_model):
    done = doctor("-m", tiny_model("flint"))
    for part, prefix in zip(batches(done), ("", "b_", "p_"), strict=True):
        assert f" {prefix}qkv=5 " in part
        assert f" {prefix}moeffn=3 {prefix}router=3 " in part
        assert "100% of the weight bytes" in part
        assert "declined" not in part
    assert "a made-up H100" in done.stdout
    assert "no window can run here" in done.stdout
    assert "llama_" not in done.stderr  # the host's log


def test_it_says_why_windows_decline(doctor, tmp_path):
    synthesize(replace(PRESETS["qwen3moe-tiny"], experts=40, vocab=2051), tmp_path / "odd.gguf")
    one, eight, many = batches(doctor("-m", tmp_path / "odd.gguf"))
    assert "moeffn: stock does not fuse this top-k" in one
    assert "100% of the weight bytes" in one and "left to stock" not in one
    assert "declined" not in eight
    assert "rows in fours" in many
    assert "NVFP4 products: 1," in many


def test_it_obeys_and_shows_the_users_switches(doctor, tiny_model):
    done = doctor("-m", tiny_model("llama"), GGML_FLASHRT_NO_BATCHED=1)
    assert "rows=" in batches(done)[1]
    assert "b_" not in batches(done)[1]
    assert "x_attn=3" in batches(done)[2]
    assert "p_qkv" not in batches(done)[2]
    assert "GGML_FLASHRT_NO_BATCHED=1" in done.stdout


@pytest.mark.parametrize(
    ("major", "said", "prefill"),
    [(12, "this machine's GPU (sm_120, 170 SMs, 99 KiB", "needs Hopper"), (7, "windows need sm_80", "p_qkv=3")],
)
def test_it_answers_for_the_machines_gpu(doctor, host, tiny_model, tmp_path, compile_library, major, said, prefill):
    if host.has_cuda:
        pytest.skip("CUDA builds do not start with a made-up driver")
    (tmp_path / "driver.c").write_text(DRIVER)
    compile_library(tmp_path / "driver.c", tmp_path / "libcuda.so.1", f"-DMAJOR={major}")
    done = doctor("-m", tiny_model("llama"), **prepend_path("LD_LIBRARY_PATH", tmp_path))
    assert prefill in batches(done)[2]
    assert said in done.stdout


def test_a_model_that_the_host_refuses_gets_its_cause(doctor, tiny_model, tmp_path):
    (tmp_path / "alien.gguf").write_bytes(tiny_model("flint").read_bytes().replace(b"flint", b"alien"))
    done = doctor("-m", tmp_path / "alien.gguf")
    assert done.returncode == 2
    assert "unknown model architecture: 'alien'" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(layout.PREBUILT.exists(), reason="a bundle needs no toolchain")
def test_without_a_model_it_checks_the_toolchain_and_builds_nothing(run, empty_cache, tmp_path):
    done = run("ggml-flashrt", "doctor")
    assert (done.returncode, done.stderr) == (0, "")
    assert shutil.which("c++") in done.stdout
    assert not list(empty_cache.glob("*"))

    done = run("ggml-flashrt", "doctor", PATH=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "apt-get install build-essential" in done.stderr


def test_it_answers_for_a_named_gpu_and_the_users_cache(doctor, tiny_model):
    done = doctor("-m", tiny_model("llama"), "--gpu", "5090", "-ctk", "q5_1", "-ctv", "q5_1")
    assert "needs Hopper" in batches(done)[2]
    answer = done.stdout.partition("Will it gain on RTX 5090?")[2]
    assert all(text in answer for text in ("and 0% in prefill", "1.79 TB/s", "a cache of q5_1 loses", "estimate"))


@pytest.mark.parametrize("preset", ["qwen35-35b", "nemotron-30b"])
def test_a_hybrid_keeps_its_windows_with_a_quantized_cache(doctor, tiny_model, preset):
    done = doctor("-m", tiny_model(preset), "-ctk", "q8_0", "-ctv", "q4_0")
    one, eight, many = batches(done)
    assert all(f" {prefix}recurrent=" in part for prefix, part in (("", one), ("b_", eight), ("p_", many)))
    assert " attn=1 " in one and " b_attn=1 " in eight and "100% of the weight bytes" in one
    lost = [line.partition(" loses ")[2].partition(";")[0] for line in done.stdout.splitlines() if " loses " in line]
    assert lost == ["p_attn in prefill"]


def test_an_old_gpu_and_a_question_without_a_model_build_nothing(run, empty_cache, tiny_model):
    assert "No model gains on T4" in run("ggml-flashrt", "doctor", "-m", tiny_model("llama"), "--gpu", "t4").stdout
    assert run("ggml-flashrt", "doctor", "--gpu", "t4").returncode == 2
    assert not list(empty_cache.glob("builds/*"))
