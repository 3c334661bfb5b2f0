"""The settings of a lerobot checkpoint: config.json and the two processors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.console import notice
from ggml_flashrt.policy.checkpoint.settings import count, settings_of, statistics, unsupported
from ggml_flashrt.policy.checkpoint.weights import open_safetensors
from ggml_flashrt.policy.processing import Processing, Scaling
from ggml_flashrt.policy.sizes import Sizes

STATE, ACTION = "observation.state", "action"
Step = dict[str, Any]

# Any other `use_*` option changes the model.
_KNOWN_SWITCHES = ("use_amp", "use_relative_actions")
_KNOWN_STEPS = (
    "absolute_actions_processor",
    "device_processor",
    "normalizer_processor",
    "pi05_prepare_state_tokenizer_processor_step",
    "relative_actions_processor",
    "rename_observations_processor",
    "to_batch_processor",
    "tokenizer_processor",
    "unnormalizer_processor",
)
_FEATURE_TYPES = ("VISUAL", "STATE", "ENV", "LANGUAGE", "ACTION", "REWARD")
_RANGES = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90"), "MIN_MAX": ("min", "max")}


def read_lerobot(folder: Path) -> tuple[Sizes, Processing]:
    with settings_of(path := folder / "config.json") as config:
        _refuse_other_models(path, config)
        periods = [float(config.get(key, getattr(Sizes, key))) for key in ("min_period", "max_period")]
        if not 0 < periods[0] <= periods[1] < np.inf:
            raise ValueError(f"min_period and max_period are {periods}")
        chunk, steps = count(config, "chunk_size", 1024), count(config, "num_inference_steps", 100)
        sizes = Sizes(chunk=chunk, steps=steps, min_period=periods[0], max_period=periods[1])
        inputs = config["input_features"]
        cameras = [key for key in inputs if inputs[key]["type"] == "VISUAL" and ".empty_camera_" not in key]
        if not cameras:
            raise ValueError("input_features names no camera")
        state_size, action_size = int(inputs[STATE]["shape"][0]), int(config["output_features"][ACTION]["shape"][0])

    with settings_of(path := folder / "policy_postprocessor.json") as pipeline:
        actions = _scaling(path, _steps(path, pipeline).get("unnormalizer_processor"), ACTION, "ACTION", action_size)

    with settings_of(path := folder / "policy_preprocessor.json") as pipeline:
        before = _steps(path, pipeline)
        if not before["pi05_prepare_state_tokenizer_processor_step"]["config"].get("include_state_in_prompt", True):
            raise unsupported(path, "include_state_in_prompt = false")
        state = _scaling(path, before.get("normalizer_processor"), STATE, "STATE", state_size)
        renames = before.get("rename_observations_processor", {}).get("config", {}).get("rename_map") or {}
        sent_as = {new: old for old, new in renames.items()}
        processing = Processing("lerobot", [sent_as.get(key, key) for key in cameras], state, actions)
        return sizes, replace(
            processing,
            state_key=sent_as.get(STATE, STATE),
            max_tokens=count(before["tokenizer_processor"]["config"], "max_length", 1024),
            relative=_relative(before.get("relative_actions_processor", {}).get("config", {}), len(actions)),
        )


def _refuse_other_models(path: Path, config: dict[str, Any]) -> None:
    if config["type"] != "pi05":
        raise unsupported(path, f"the policy type {config['type']}")
    for key, value in config.items():
        if key.startswith("use_") and value and key not in _KNOWN_SWITCHES:
            raise unsupported(path, key)
    for key, feature in config["input_features"].items():
        if feature["type"] not in _FEATURE_TYPES:
            raise unsupported(path, f"{key} of the type {feature['type']!r}")
    if config.get("rtc_config") and config["rtc_config"].get("enabled", True):
        raise unsupported(path, "rtc_config")
    if config.get("n_obs_steps", 1) != 1:
        raise unsupported(path, f"n_obs_steps = {config['n_obs_steps']!r}")
    if len(set(config.get("image_resolution", ()))) > 1:
        raise unsupported(path, f"image_resolution = {config['image_resolution']}")


def _steps(path: Path, pipeline: dict[str, Any]) -> dict[str, Step]:
    steps = {}
    for step in pipeline["steps"]:
        name = step.get("registry_name") or step["class"]
        if name in _KNOWN_STEPS:
            steps[name] = step
        elif step["config"].get("enabled", True):
            raise unsupported(path, f"the step {name}")
    return steps


def _scaling(path: Path, step: Step | None, key: str, kind: str, size: int) -> Scaling:
    config = step["config"] if step else {"norm_map": {}}
    if (visual := config["norm_map"].get("VISUAL", "IDENTITY")) != "IDENTITY":
        raise unsupported(path, f"norm_map VISUAL = {visual}")
    if config.get("normalize_observation_keys") is not None:
        raise unsupported(path, "normalize_observation_keys")
    mode = config["norm_map"].get(kind, "IDENTITY")
    if mode == "IDENTITY":
        return Scaling.identity(size)
    if mode not in (*_RANGES, "MEAN_STD"):
        raise unsupported(path, f"norm_map {kind} = {mode}")
    table = {}
    if step and step.get("state_file"):
        with open_safetensors(path.parent / step["state_file"]) as file:
            table = {name: file.get_tensor(name) for name in file.keys() if name.startswith(f"{key}.")}  # noqa: SIM118
    if not table or (key == STATE and key not in config["features"]):
        notice(f"{path} has no statistics for {key}, so, as in lerobot, it is not normalised.")
        return Scaling.identity(size)
    epsilon = float(config.get("eps", 1e-8))
    first, second = statistics(table, *(f"{key}.{name}" for name in _RANGES.get(mode, ("mean", "std"))))
    if mode == "MEAN_STD":
        return Scaling(first.tolist(), (second + epsilon).tolist())
    return Scaling.of_range(first, np.where(second == first, epsilon, second - first))


def _relative(config: dict[str, Any], size: int) -> list[int]:
    if not config.get("enabled"):
        return []
    excluded = [str(joint).lower() for joint in config.get("exclude_joints") or () if joint]
    names = dict(enumerate(config.get("action_names") or ()))
    return [index for index in range(size) if not any(word in names.get(index, "").lower() for word in excluded)]
