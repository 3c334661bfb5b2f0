"""`policy convert` and `synth`."""

import hashlib
import json
import shutil
import tracemalloc
from math import prod

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy import file as policy_file
from ggml_flashrt.policy.checkpoint import convert
from ggml_flashrt.policy.checkpoint.convert import convert_checkpoint
from ggml_flashrt.policy.file import open_policy_file, read_weight
from ggml_flashrt.policy.sizes import EMBEDDINGS, Sizes, weight_shapes
from ggml_flashrt.policy.synth import POLICY_PRESETS, synthesize_policy

GATE = "paligemma_with_expert.gemma_expert.model.layers.1.mlp.gate_proj.weight"
HEAD = "paligemma_with_expert.paligemma.lm_head.weight"


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def converted(folder, **options):
    convert_checkpoint(folder, folder.parent / "out.gguf", **{"state_form": "plain"} | options)
    return open_policy_file(folder.parent / "out.gguf")


@pytest.mark.parametrize(("kind", "error"), [("BF16", 0), ("F32", 0), ("F16", 1e-6), ("NVFP4", 0.1)])
def test_an_openpi_checkpoint_keeps_its_weights_statistics_and_tokenizer(openpi_checkpoint, kind, error):
    file = converted(openpi_checkpoint, kind=kind)
    source = load_file(openpi_checkpoint / "model.safetensors")
    for name, key in ((EMBEDDINGS, HEAD), ("expert.layers.1.mlp.gate_proj.weight", GATE)):
        wanted = source[key].astype("f").ravel()
        assert np.linalg.norm(read_weight(file, name) - wanted) <= error * np.linalg.norm(wanted)
    assert (file.kind, file.sizes.chunk, file.sizes.side, file.sizes.min_period) == (kind, 4, 28, 0.004)
    assert file.processing.actions.restore(np.ones(14)) == pytest.approx(6 + 1e-6, abs=1e-12)
    assert file.tokenizer == (openpi_checkpoint / "tokenizer.model").read_bytes()


def test_shards_other_names_and_windows_text_give_the_same_file(openpi_checkpoint):
    clean = converted(openpi_checkpoint).path.read_bytes()
    tensors = load_file(openpi_checkpoint / "model.safetensors")
    renamed = [
        ("model." + key.replace("vision_model.", "").replace("language_model.", "language_model.model."), value)
        for key, value in tensors.items()
    ]
    (openpi_checkpoint / "model.safetensors").unlink()
    for shard in (0, 1):
        save_file(dict(renamed[shard::2]), openpi_checkpoint / f"model-0000{shard + 1}-of-00002.safetensors")
    for path in openpi_checkpoint.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert converted(openpi_checkpoint).path.read_bytes() == clean


def test_a_weight_is_never_whole_in_memory(openpi_checkpoint, monkeypatch):
    large = np.ones((200_000, 64), "f")
    edit_weights(openpi_checkpoint, lambda tensors: tensors.update({HEAD: large}))
    monkeypatch.setattr(convert, "read_tokenizer", lambda *_: b"")
    monkeypatch.setattr(policy_file, "PIECE_VALUES", 1 << 15)
    tracemalloc.start()
    converted(openpi_checkpoint)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 4


STATISTICS = "assets/trossen/norm_stats.json"
BAD_OPENPI = {
    "the tensor state_proj.weight": lambda at: edit_weights(at, lambda it: it.update({"state_proj.weight": it[GATE]})),
    "no weight for expert.layers.1.mlp.gate_proj": lambda at: edit_weights(at, lambda it: it.pop(GATE)),
    "has the shape": lambda at: edit_weights(at, lambda it: it.update({GATE: np.ones((3, 64), "f")})),
    "in I8": lambda at: edit_weights(at, lambda it: it.update({GATE: np.ones((64, 64), np.int8)})),
    "holds a NaN": lambda at: edit_weights(at, lambda it: it.update({GATE: np.full((64, 64), np.nan, "f")})),
    "too large for F16": lambda at: edit_weights(at, lambda it: it.update({GATE: np.full((64, 64), 1e5, "f")})),
    "git lfs pull": lambda at: (at / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    "Orbax": lambda at: ((at / "model.safetensors").unlink(), (at / "params").mkdir()),
    "--stats": lambda at: shutil.copytree(at / "assets/trossen", at / "assets/droid"),
    "lacks 'q01'": lambda at: edit_json(at / STATISTICS, lambda it: it["norm_stats"]["state"].pop("q01")),
    "finite numbers": lambda at: edit_json(at / STATISTICS, lambda it: it["norm_stats"]["state"].update(q01=None)),
    "line 1": lambda at: (at / "config.json").write_text("{'action_horizon': 4}"),
    "--chunk": lambda at: (at / "config.json").unlink(),
    "there is no tokenizer": lambda at: (at / "tokenizer.model").unlink(),
    "500 tokens, and the model 900": lambda at: edit_weights(at, lambda it: it.update({HEAD: np.ones((900, 64), "f")})),
    "no <bos> token": lambda at: (path := at / "tokenizer.model").write_bytes(
        path.read_bytes().replace(b"<bos>", b"<sob>")
    ),
    "neither SentencePiece nor JSON": lambda at: (at / "tokenizer.model").write_text("<html>"),
}


@pytest.mark.parametrize("message", BAD_OPENPI)
def test_a_bad_checkpoint_is_refused_and_nothing_is_lost(openpi_checkpoint, message):
    (out := openpi_checkpoint.parent / "out.gguf").write_text("earlier")
    BAD_OPENPI[message](openpi_checkpoint)
    with pytest.raises(UserError, match=message):
        converted(openpi_checkpoint, kind="F16")
    assert out.read_text() == "earlier"
    assert sorted(out.parent.iterdir()) == [out, openpi_checkpoint]


def test_the_command(run, openpi_checkpoint, tmp_path):
    words = ("ggml-flashrt", "policy", "convert", openpi_checkpoint)
    unsure = run(*words, tmp_path / "out.gguf")
    assert (unsure.returncode, unsure.stderr.count("\n")) == (2, 1)
    assert "--state none" in unsure.stderr
    assert run(*words, openpi_checkpoint / "model.safetensors", "--state", "none").returncode == 2
    assert run(*words, tmp_path / "out.gguf", "--state", "none", "--type", "nvfp4", "--chunk", 9).returncode == 0
    file = open_policy_file(tmp_path / "out.gguf")
    assert (file.kind, file.processing.state_form, file.sizes.chunk) == ("NVFP4", "none", 9)


PREPROCESSOR = "policy_preprocessor.json"
LEROBOT_OPTIONS = {
    "use_visual_memory": ("config.json", lambda it: it.update(use_visual_memory=True)),
    "use_proprioceptive_memory": ("config.json", lambda it: it.update(use_proprioceptive_memory=True)),
    "rtc_config": ("config.json", lambda it: it.update(rtc_config={"enabled": True})),
    "n_obs_steps": ("config.json", lambda it: it.update(n_obs_steps=2)),
    "image_resolution": ("config.json", lambda it: it.update(image_resolution=[224, 448])),
    "hand of the type 'visual'": ("config.json", lambda it: it["input_features"].update(hand={"type": "visual"})),
    "policy type pi0": ("config.json", lambda it: it.update(type="pi0")),
    "the step crop": (PREPROCESSOR, lambda it: it["steps"].append({"registry_name": "crop", "config": {}})),
    "VISUAL = MEAN_STD": (PREPROCESSOR, lambda it: it["steps"][3]["config"]["norm_map"].update(VISUAL="MEAN_STD")),
    "STATE = LOG": (PREPROCESSOR, lambda it: it["steps"][3]["config"]["norm_map"].update(STATE="LOG")),
}


def test_lerobot_options_that_are_not_implemented_are_refused_by_name(lerobot, tmp_path):
    for index, (option, (name, change)) in enumerate(LEROBOT_OPTIONS.items()):
        folder = shutil.copytree(lerobot["quantiles"].folder, tmp_path / str(index))
        edit_json(folder / name, change)
        with pytest.raises(UserError, match=f"{option}.*not implemented"):
            converted(folder)


def test_observations_have_the_keys_that_lerobot_renames(lerobot, tmp_path):
    folder = shutil.copytree(lerobot["quantiles"].folder, tmp_path / "renamed")
    renames = {"hand": "observation.images.wrist", "joints": "observation.state"}
    edit_json(folder / PREPROCESSOR, lambda it: it["steps"][0]["config"].update(rename_map=renames))
    processing = converted(folder).processing
    assert (processing.cameras[1], processing.state_key) == ("hand", "joints")


def test_the_preset_has_the_published_number_of_parameters():
    assert POLICY_PRESETS["pi05"] == Sizes()
    assert sum(map(prod, weight_shapes(Sizes()).values())) == pytest.approx(3.353e9, abs=1e6)


def test_synth_follows_its_seed_and_layers(run, tiny_policy, tmp_path):
    def digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    assert run("ggml-flashrt", "synth", "pi05-tiny", tmp_path / "same.gguf").returncode == 0
    synthesize_policy("pi05-tiny", tmp_path / "other.gguf", seed=1)
    synthesize_policy("pi05-tiny", tmp_path / "one.gguf", layers=1)
    assert digest(tiny_policy()) == digest(tmp_path / "same.gguf") != digest(tmp_path / "other.gguf")
    assert open_policy_file(tmp_path / "one.gguf").sizes.expert.layers == 1
