"""What `serve` says and remembers at its start, on builds that claim a GPU. The matchers are the real ones."""

import json
import os
import re
import shutil

import pytest

from ggml_flashrt import __version__
from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.serving.devices import REQUIRE_GPU
from kit.adapters import write_lora

START = f"ggml-flashrt {__version__} on Made-up GPU: "


@pytest.fixture
def serve(gpu, run, write_program, tmp_path, monkeypatch):
    """A function that gives `serve`'s lines, and the flags and variables of the server that it became."""
    write_program(gpu.flashrt / "llama-server", "print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "a cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LLAMA_ARG_PORT", "0")

    def start(*flags, **variables):
        done = run("ggml-flashrt", "serve", "--no-self-check", *flags, **variables)
        assert done.returncode == 0, done.stderr
        return done.stderr.splitlines(), *json.loads(done.stdout)

    return start


def share(lines):
    return int(re.fullmatch(rf"{START}windows take (\d+)% of a token's weight bytes; turned off: .+\.", lines[0])[1])


def test_a_second_start_lists_no_devices_asks_no_matcher_and_writes_nothing(serve, gpu, tiny_model, tmp_path):
    model = shutil.copy(tiny_model("llama"), tmp_path / "model.gguf")
    first = serve("-m", model)[0]
    assert len(first) == 1 and share(first) == 100 and first[0].endswith("turned off: nothing.")
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("a cache/**/*")}
    gpu.python.unlink()  # without which the matchers cannot be asked
    (gpu.python / "llama_cpp").mkdir(parents=True)
    (gpu.stock / "llama-bench").chmod(0)
    assert serve("-m", model)[0] == first
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("a cache/**/*")} == stored

    os.utime(model, (1, 1))
    assert "is not known, as asking the matchers failed" in serve("-m", model)[0][0]


def test_a_cache_that_cannot_be_written_or_is_damaged_stops_nothing(serve, tiny_model, tmp_path):
    serve()
    (record,) = tmp_path.glob("a cache/serve/*")
    record.write_text("[")
    assert serve()[0] == [
        f"{START}the share of the model that windows take is not known, as this is a router; turned off: nothing."
    ]
    shutil.rmtree(record.parent)
    record.parent.touch()
    *complaints, line = serve("-m", tiny_model("llama"))[0]
    assert share([line]) == 100 and all("is not remembered" in complaint for complaint in complaints)


def test_switches_are_named_and_lower_the_share(serve, tiny_model):
    lines = serve(
        "-m", tiny_model("llama"), GGML_FLASHRT_NO_DENSEFFN=1, GGML_FLASHRT_NO_MATVEC=1, GGML_FLASHRT_NO_OPROJ=1
    )[0]
    assert 0 < share(lines) < 70 and lines[0].endswith("turned off: denseffn, matvec, oproj.")
    lines = serve("-m", tiny_model("llama"), GGML_CUDA_DISABLE_FUSION=1)[0]
    assert lines == [f"{START}no window runs; turned off: every window, by GGML_CUDA_DISABLE_FUSION."]


def test_each_flag_that_loses_windows_gets_a_warning(serve, tiny_model, tmp_path):
    lora = write_lora(tiny_model("llama"), tmp_path / "an adapter.gguf")
    flags = ("-ctk", "bf16", "-fa", "off", "--lora-scaled", f"{lora}:0.5", "--control-vector", "v.gguf", "-nkvo")
    lines = serve("-m", tiny_model("llama"), *flags, "-ngl", 1, "--cpu-moe")[0]
    assert "windows take at most" in lines[0]
    lost = dict(re.findall(r"^Warning: (.+) loses windows: (.+)\.$", "\n".join(lines), re.MULTILINE))
    assert lost["--cache-type-k bf16"] == "p_attn" and "b_attn" in lost["--flash-attn off"]
    assert "denseffn" in lost[f"--lora-scaled '{lora}:0.5'"].split(", ")
    assert lines[-2:] == [
        f"Warning: {flag} keeps work on the CPU, where no window runs."
        for flag in ("--n-gpu-layers 1", "--no-kv-offload")
    ]


def test_flags_that_lose_nothing_get_none(serve, tiny_model):
    lines = serve(
        "-m", tiny_model("llama"), "-ctk", "f16", "-fa", "on", "-ngl", 99, "-ncmoe", 0, "--spec-type", "none"
    )[0]
    assert len(lines) == 1 and share(lines) == 100


@pytest.mark.parametrize(
    ("preset", "flags", "causes"),
    [
        ("llama", "-np 4", []),
        ("llama", "-np 1 -kvu", []),
        ("llama", "-no-kvu", ["slots share a cache"]),
        ("llama", "-np 2 -kvu -ngl 1", ["--n-gpu-layers 1 keeps work", "slots share a cache"]),
        ("flint", "-np 1", ["sliding window"]),
        ("flint", "-np 1 --swa-full", []),
    ],
)
def test_settings_that_break_the_invariant_level_are_named(serve, tiny_model, preset, flags, causes):
    lines = serve("-m", tiny_model(preset), *flags.split(), GGML_FLASHRT_INVARIANT=1)[0]
    warnings = [line for line in lines if line.startswith("Warning: GGML_FLASHRT_INVARIANT")]
    assert len(warnings) == len(causes) and all(map(str.__contains__, warnings, causes)), lines


def test_the_ubatch_of_config_ini_stands(serve, tiny_model, tmp_path):
    assert serve("-m", tiny_model("flint"))[1][:2] == ["-ub", "2048"]
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text(f"ub = 256\nmodel = {tiny_model('flint')}\n")
    lines, flags, _ = serve()
    assert flags == [] and len(lines) == 1 and share(lines) > 90


def test_a_download_is_described_once_it_is_there_and_gets_no_flags(serve, tiny_model, tmp_path):
    assert "not known, as the server downloads it" in serve("-hf", "a/b")[0][0]
    for folder in ("refs", "snapshots/1"):
        (tmp_path / "hub/models--a--b" / folder).mkdir(parents=True)
    (tmp_path / "hub/models--a--b/refs/main").write_text("1")
    for name in ("b.gguf", "mmproj-b.gguf"):
        (tmp_path / "hub/models--a--b/snapshots/1" / name).symlink_to(tiny_model("flint"))
    lines, flags, _ = serve("-hf", "a/b")
    assert share(lines) > 90 and "faster with -ub 2048" in lines[1] and flags == ["-hf", "a/b"]


def test_a_required_gpu_reaches_the_server_and_builds_that_see_none_are_refused(serve, gpu, run, write_program):
    assert serve("--require-gpu")[2][REQUIRE_GPU] == "1"
    write_program(gpu.stock / "llama-bench", "print('Available devices:')")
    done = run("ggml-flashrt", "serve", **{REQUIRE_GPU: 1})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and "can use none" in done.stderr
