"""From raw observations to unnormalised actions, against lerobot."""

import subprocess

import numpy as np
import pytest

from ggml_flashrt import layout
from ggml_flashrt.host.binding import binding_dir
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.policy import Policy, library
from ggml_flashrt.policy.checkpoint.convert import convert_checkpoint

TOLERANCE = 1e-4
NATIVE = layout.PROJECT / "ggml_flashrt" / "policy" / "native"
CAUSAL_MASK = """
    Tensor open = mask(pass), cell = ggml_repeat(context_, ggml_arange(context_, 0, open->ne[0], 1), open);
    Tensor token = ggml_reshape_2d(context_, ggml_arange(context_, 0, open->ne[1], 1), 1, open->ne[1]);
    Tensor later = ggml_step(context_, ggml_sub(context_, cell, token));
    Tensor prefix_mask = ggml_add(context_, open, ggml_scale(context_, later, -1e30f));
"""
FAULTS = {
    "none": ("graph.cpp", "kRopeBase = 10000", "kRopeBase = 1e4"),
    "swapped scale and shift": (
        "model.cpp",
        "plus_one(third(0))), keep(third(1))",
        "plus_one(third(1))), keep(third(0))",
    ),
    "causal prefix": ("graph.cpp", "Tensor prefix_mask = mask(pass);", CAUSAL_MASK),
    "dropped step": ("graph.cpp", "step < model_.steps;", "step < model_.steps - 1;"),
}


def errors(saved, path, host):
    """The largest error in each case."""
    found = []
    for (observation, noise), wanted in zip(saved.cases, saved.actions, strict=True):
        cameras = [key for key in observation if ".images." in key]
        with Policy(path, cameras=cameras, threads=1, build=host.flashrt) as policy:
            actions = policy.infer(observation, noise)["actions"]
        assert actions.shape == wanted.shape
        found.append(np.abs(actions - wanted).max())
    return found


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu(host):
    if host.devices:
        pytest.skip("a GPU multiplies F32 in TF32")


@pytest.mark.parametrize("job", ["quantiles", "relative", "ranges"])
@pytest.mark.parametrize("tokenizer", ["../tokenizer.model", None], ids=["sentencepiece", "saved tokenizer.json"])
def test_f32_gives_lerobots_actions(lerobot, host, tmp_path, job, tokenizer):
    saved = lerobot[job]
    convert_checkpoint(saved.folder, tmp_path / "f32.gguf", "F32", tokenizer and saved.folder / tokenizer)
    found = errors(saved, tmp_path / "f32.gguf", host)
    assert max(found) < TOLERANCE


@pytest.mark.parametrize(("kind", "bound"), [("BF16", 0.03), ("F16", 0.006), ("NVFP4", 0.5)])
def test_smaller_types_stay_near(lerobot, host, tmp_path, kind, bound):
    convert_checkpoint(lerobot["quantiles"].folder, tmp_path / "small.gguf", kind)
    found = errors(lerobot["quantiles"], tmp_path / "small.gguf", host)
    assert TOLERANCE < max(found) < bound


@pytest.fixture(scope="module")
def compile_native(host, tmp_path_factory):
    """A function that links the library with one file's text changed."""
    include = binding_dir(host) / read_pin().tree / "ggml" / "include"
    if not (include / "ggml-cpp.h").exists():
        pytest.skip("needs ggml's headers, which a bundle lacks")
    objects = tmp_path_factory.mktemp("objects")
    compiler = ["c++", "-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{include}", f"-I{NATIVE}"]
    subprocess.run([*compiler, "-c", *NATIVE.glob("*.cpp")], cwd=objects, check=True)

    def link(out, name, old, new):
        text = (NATIVE / name).read_text()
        assert text.count(old) == 1
        out.with_name(name).write_text(text.replace(old, new))
        others = [path for path in objects.iterdir() if path.stem != name.removesuffix(".cpp")]
        ggml = [f"-L{host.flashrt}", "-lggml", "-lggml-base"]
        subprocess.run([*compiler, "-shared", out.with_name(name), *others, *ggml, "-o", out], check=True)

    return link


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_fail(lerobot, host, compile_native, tmp_path, monkeypatch, fault):
    compile_native(tmp_path / "faulty.so", *FAULTS[fault])
    monkeypatch.setattr(library, "LIBRARY", tmp_path / "faulty.so")
    convert_checkpoint(lerobot["quantiles"].folder, tmp_path / "f32.gguf", "F32")
    found = errors(lerobot["quantiles"], tmp_path / "f32.gguf", host)
    assert max(found) < TOLERANCE if fault == "none" else min(found) > 100 * TOLERANCE
