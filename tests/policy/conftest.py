"""Checkpoints that lerobot itself saved, with its actions, and the tiny preset."""

import io
import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from ggml_flashrt.policy.reference import install_apart, reference_path
from ggml_flashrt.policy.sizes import Sizes, Tower, weight_shapes
from ggml_flashrt.policy.synth import synthesize_policy
from ggml_flashrt.text import mixed_text

LEROBOT = (
    "lerobot==0.7.1", "draccus==0.11.6", "einops==0.8.2", "mergedeep==1.3.4", "termcolor==3.4.0", "toml==0.10.2",
    "typing-inspect==0.9.0",
)  # fmt: skip
CAMERAS = [f"observation.images.{name}" for name in ("top", "wrist", "side")]
CHUNK = 6
# The task, and each view's height and width. The last task is cut at 200 tokens.
SCENES = [
    ("go", [(224, 224)]),
    (" pick_up the\nred cup ", [(480, 640), (97, 61)]),
    (
        "put the mug, the bowl and the café's plate into the second drawer from the top",
        [(224, 224), (180, 320), (256, 256)],
    ),
    ("fold the shirt and " * 50, [(300, 200), (224, 224)]),
]


@dataclass(frozen=True)
class Saved:
    folder: Path
    cases: list  # observations and noises
    actions: list
    statistics: dict


def _job(seed, scenes, state_mode, action_mode, **options):
    random = np.random.default_rng(seed)

    def table(size):
        mean, std = random.normal(size=size).astype("f"), random.uniform(0.3, 1, size).astype("f")
        spreads = {"min": -3, "q01": -2, "q10": -1, "q90": 1.2, "q99": 2.5, "max": 3.5}
        return {"mean": mean, "std": std} | {name: mean + spread * std for name, spread in spreads.items()}

    statistics = {"observation.state": table(8), "action": table(7)}
    ranges = statistics["observation.state"]
    for name in ("q01", "q99"):
        ranges[name][7] = 0.25  # a joint that never moved

    def case(task, views):
        state = random.normal(ranges["mean"], ranges["std"]).astype("f")
        state[[0, 1, 2, 3, 7]] = ranges["q01"][0], ranges["q99"][1], -50, 50, 0.25
        images = {key: random.integers(0, 256, (*size, 3), np.uint8) for key, size in zip(CAMERAS, views, strict=False)}
        return images | {"observation.state": state, "task": task}, random.normal(size=(CHUNK, 32)).astype("f")

    return {
        "cameras": CAMERAS,
        "modes": {"VISUAL": "IDENTITY", "STATE": state_mode, "ACTION": action_mode},
        "statistics": statistics,
        "options": {"chunk_size": CHUNK, "n_action_steps": CHUNK} | options,
        "cases": [case(*scene) for scene in scenes],
    }


JOINTS = [*(f"joint_{index}" for index in range(6)), "left_Gripper"]
JOBS = {
    "quantiles": _job(0, SCENES, "QUANTILES", "QUANTILES"),
    "relative": _job(1, SCENES[:1], "MEAN_STD", "MEAN_STD", use_relative_actions=True, action_feature_names=JOINTS),
    "ranges": _job(2, SCENES[:1], "MIN_MAX", "QUANTILE10", num_inference_steps=3, empty_cameras=1, min_period=0.01),
}


@pytest.fixture(scope="session")
def sentencepiece_model():
    """With PaliGemma's settings, and a small vocabulary."""
    model = io.BytesIO()
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(mixed_text()[300:40_000].splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["\n", "<mask>"],
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"},
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture(scope="session")
def lerobot(tmp_path_factory, sentencepiece_model):
    """What lerobot saved and computed for each of `JOBS`."""
    pytest.importorskip("torch", reason="needs the `hf` extra")
    folder = tmp_path_factory.mktemp("lerobot")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model)
    (folder / "jobs.pickle").write_bytes(pickle.dumps(JOBS))
    packages = [*reference_path(), str(install_apart("lerobot", LEROBOT, "--ignore-requires-python"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(packages), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    runner = Path(__file__).with_name("lerobot_runner.py")
    done = subprocess.run([sys.executable, "-P", runner, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    actions = pickle.loads((folder / "actions.pickle").read_bytes())
    return {name: Saved(folder / name, job["cases"], actions[name], job["statistics"]) for name, job in JOBS.items()}


@pytest.fixture(scope="session")
def tiny_policy(tmp_path_factory):
    """A function from a type to the path of pi05-tiny in it."""
    folder = tmp_path_factory.mktemp("policies")

    @cache
    def write(kind="BF16"):
        synthesize_policy("pi05-tiny", folder / f"{kind}.gguf", kind=kind)
        return folder / f"{kind}.gguf"

    return write


@pytest.fixture(scope="session")
def openpi_client():
    """A function that imports a module of the unchanged openpi-client."""
    folder = str(install_apart("openpi-client", ("openpi-client==0.1.2",)))
    sys.path.append(folder)
    yield lambda name: import_module(f"openpi_client.{name}")
    sys.path.remove(folder)


SMALL = Sizes(Tower(1, 32, 24, 16), Tower(2, 64, 64, 2), Tower(2, 64, 64, 2), 32, side=28, vocabulary=512, chunk=4)
STARTS = {
    "vision.": "paligemma_with_expert.paligemma.model.vision_tower.vision_model.",
    "projector.": "paligemma_with_expert.paligemma.model.multi_modal_projector.",
    "prefix.embed_tokens.": "paligemma_with_expert.paligemma.lm_head.",
    "prefix.": "paligemma_with_expert.paligemma.model.language_model.",
    "expert.": "paligemma_with_expert.gemma_expert.model.",
    "": "",
}


@pytest.fixture
def openpi_checkpoint(tmp_path, sentencepiece_model):
    """A folder as openpi's converter lays it out, for ALOHA, in BF16."""
    folder, random, tensors = tmp_path / "pi05 aloha", np.random.default_rng(0), {}
    (folder / "assets" / "trossen").mkdir(parents=True)
    for name, shape in weight_shapes(SMALL).items():
        start = next(start for start in STARTS if name.startswith(start))
        values = random.normal(0, 0.1, shape).astype(pytest.importorskip("ml_dtypes").bfloat16)
        tensors[STARTS[start] + name.removeprefix(start)] = values
    tensors["paligemma_with_expert.gemma_expert.lm_head.weight"] = np.zeros((512, 64), "f")
    pytest.importorskip("safetensors.numpy").save_file(tensors, folder / "model.safetensors")
    table = {"mean": [0] * 14, "std": [1] * 14, "q01": [-2] * 14, "q99": [6] * 14}
    (folder / "assets/trossen/norm_stats.json").write_text(
        json.dumps({"norm_stats": {"state": table, "actions": table}})
    )
    (folder / "config.json").write_text(json.dumps({"action_dim": 32, "action_horizon": 4, "precision": "bfloat16"}))
    (folder / "tokenizer.model").write_bytes(sentencepiece_model)
    return folder
