"""Bad input gets one line and status 2, before any download or build."""

import pytest

from ggml_flashrt import layout
from ggml_flashrt.host.build import PREBUILT_VARIABLE

BUILDS = pytest.mark.skipif(layout.PREBUILT.exists(), reason="a bundle does not build")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ggml-flashrt compare -m missing.gguf", "No such file"),
        ("ggml-flashrt compare -m cut.gguf", "cut off"),
        ("ggml-flashrt compare --json missing/report.json", "cannot write"),
        ("ggml-flashrt compare --json good.gguf", "named like a model"),
        ("ggml-flashrt compare --set NOVALUE", "should look like"),
        ("ggml-flashrt doctor -m cut.gguf", "cut off"),
        ("ggml-flashrt serve -m model.safetensors", "safetensors"),
        ("ggml-flashrt serve -md good.gguf --fp8", "add -m"),
        pytest.param("ggml-flashrt build --cpu --arch 90", "contradict", marks=BUILDS),
        ("ggml-flashrt build --arch sm_90", "should look like 90"),
        pytest.param("ggml-flashrt build --cpu --source .", "top folder of llama.cpp", marks=BUILDS),
        ("ggml-flashrt bundle missing/out.tar.xz", "cannot write"),
        ("logit_identity.py -m good.gguf -m .", "folder"),
        ("logit_identity.py -m good.gguf -f missing.txt", "No such file"),
        ("logit_identity.py -m good.gguf --suite nonsense", "decode"),
        ("logit_identity.py -m good.gguf --positions 0", "range"),
        ("batched_bench.py -m good.gguf -c 4096", "use -c 128000"),
        ("batched_bench.py -m good.gguf --plot plot.txt", ".png"),
        ("served_bench.py -m good.gguf", "cannot hold 100,000 + 128"),
        ("served_bench.py -m good.gguf --clients 0", "range"),
        ("quality.py logits -m good.gguf --reference good.gguf", "NVFP4 tensors"),
        ("quality.py logits -m good.gguf --reference good.gguf --contexts 64", "fewer --positions"),
        ("quality.py tasks missing.jsonl -m good.gguf --run-code", "No such file"),
        ("quality.py tasks good.gguf -m good.gguf --run-code", "not UTF-8"),
        ("soak.py -m cut.gguf", "cut off"),
        ("soak.py -m good.gguf --seconds 0", "range"),
        ("quality.py arrays good.gguf good.gguf good.gguf", "numpy.save"),
    ],
)
def test_one_line_and_no_work(run, tiny_model, tmp_path, empty_cache, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.gguf").symlink_to(tiny_model("llama"))
    (tmp_path / "cut.gguf").write_bytes(tiny_model("llama").read_bytes()[:-100])
    (tmp_path / "model.safetensors").write_bytes(b'\2\0\0\0\0\0\0\0{"')
    before = set(tmp_path.iterdir())
    done = run(*line.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
    assert set(tmp_path.iterdir()) - {empty_cache} == before
    assert not list(empty_cache.glob("*"))


@pytest.mark.parametrize("script", ["backend_ops.py", "batched_bench.py"])
def test_a_check_that_needs_a_gpu_does_not_pass_without_one(run, host, tiny_model, script):
    model = ("-m", tiny_model("llama")) if script == "batched_bench.py" else ()
    done = run(script, *model, CUDA_VISIBLE_DEVICES="", **{PREBUILT_VARIABLE: host.root})
    assert done.returncode == 2
    assert "did not run" in done.stderr
