"""Has lerobot save tiny random checkpoints, and act on observations. It runs as a script, with its own packages.

Usage: lerobot_runner.py FOLDER, where FOLDER holds `jobs.pickle` and `tokenizer.model`.
"""

import importlib.machinery
import pickle
import re
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch
from transformers import GemmaTokenizer

VOCABULARY = 512
FUTURE = b"from __future__ import annotations\n"


def import_lerobot():
    """lerobot's Pi0.5, without its other policies, torchvision or Python 3.12. No line that computes is changed."""
    compile_source = importlib.machinery.SourceFileLoader.source_to_code

    def without_type_parameters(loader, data, path, **options):
        if "lerobot" in Path(path).parts[-4:] and re.search(rb"(def|class) \w+\[", data):
            data = re.sub(rb"(def \w+)\[.*?\]\(", rb"\1(", data)
            data = re.sub(
                rb"(class \w+)\[.*?\](\(.*\):\n)", rb"\1\2    __class_getitem__ = classmethod(lambda c, _: c)\n", data
            )
            data = data if FUTURE in data else FUTURE + data
        return compile_source(loader, data, path, **options)

    importlib.machinery.SourceFileLoader.source_to_code = without_type_parameters
    import lerobot

    sys.modules.update({f"lerobot.{name}": MagicMock() for name in ("envs", "transforms", "processor.hil_processor")})
    sys.modules["lerobot.policies"] = policies = types.ModuleType("lerobot.policies")
    policies.__path__ = [str(Path(lerobot.__file__).parent / "policies")]
    from lerobot.policies.pi05 import modeling_pi05

    return modeling_pi05


def shrink(modeling):
    full_size = modeling.PaliGemmaForConditionalGenerationWithPiGemma
    full_expert = modeling.PiGemmaForCausalLM

    def paligemma(config):
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers = 128, 80, 2
        config.text_config.vocab_size, vision.projection_dim = VOCABULARY, config.text_config.hidden_size
        return full_size(config=config)

    def expert(config):
        config.vocab_size = VOCABULARY
        return full_expert(config=config)

    widths = {"gemma_2b": 128, "gemma_300m": 64}
    modeling.get_gemma_config = lambda variant: modeling.GemmaConfig(widths[variant], 3, 192, 8, 1, 16)
    modeling.PaliGemmaForConditionalGenerationWithPiGemma, modeling.PiGemmaForCausalLM = paligemma, expert


def randomise(policy):
    """The library's own initial weights are too small, or zero, to show a fault."""
    torch.manual_seed(0)
    for name, weight in policy.named_parameters():
        weight.data.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2)
        if "vision_tower" in name and "norm" in name and name.endswith("weight"):
            weight.data += 1


def run(modeling, folder, job):
    from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors

    sizes = {key: len(table["mean"]) for key, table in job["statistics"].items()}
    inputs = {key: PolicyFeature(FeatureType.VISUAL, (3, 224, 224)) for key in job["cameras"]}
    config = modeling.PI05Config(
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, (sizes["observation.state"],))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (sizes["action"],))},
        normalization_mapping={kind: NormalizationMode(mode) for kind, mode in job["modes"].items()},
        text_tokenizer_name=str(folder.parent / "tokenizer"),
        device="cpu",
        **job["options"],
    )
    policy = modeling.PI05Policy(config).eval()
    randomise(policy)
    statistics = {
        key: {name: torch.tensor(row) for name, row in table.items()} for key, table in job["statistics"].items()
    }
    before, after = make_pi05_pre_post_processors(config, statistics)
    for part in (policy, before, after):
        part.save_pretrained(folder)

    def act(observation, noise):
        batch = {key: value if key == "task" else torch.tensor(value) for key, value in observation.items()}
        batch |= {key: batch[key].permute(2, 0, 1) / 255 for key in job["cameras"] if key in batch}
        return after(policy.predict_action_chunk(before(batch), noise=torch.tensor(noise[None])))[0].numpy()

    return [act(*case) for case in job["cases"]]


def main(folder):
    GemmaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder / "tokenizer")
    modeling = import_lerobot()
    shrink(modeling)
    jobs = pickle.loads((folder / "jobs.pickle").read_bytes())
    actions = {name: run(modeling, folder / name, job) for name, job in jobs.items()}
    (folder / "actions.pickle").write_bytes(pickle.dumps(actions))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
