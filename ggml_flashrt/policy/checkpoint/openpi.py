"""The settings of an openpi checkpoint that its converter has turned into safetensors."""

from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.checkpoint.settings import count, settings_of, statistics, unsupported
from ggml_flashrt.policy.processing import Processing, Scaling
from ggml_flashrt.policy.sizes import Sizes

CAMERAS = [f"image/{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]
STATISTICS = "norm_stats.json"


def read_openpi(folder: Path, stats: Path | None, chunk: int | None) -> tuple[Sizes, Processing]:
    if (path := folder / "config.json").exists():
        with settings_of(path) as config:
            if not config.get("pi05", True):
                raise unsupported(path, "pi05 = false")
            chunk = chunk or count(config, "action_horizon", 1024)
    if not chunk:
        raise UserError(f"{folder} has no config.json to tell its action_horizon; give that number as --chunk.")
    with settings_of(stats or _only_statistics(folder)) as document:
        ranges = [statistics(document["norm_stats"][name], "q01", "q99") for name in ("state", "actions")]
    state, actions = (Scaling.of_range(low, high - low + 1e-6) for low, high in ranges)
    return Sizes(chunk=chunk), Processing("openpi", CAMERAS, state, actions, state_key="state")


def _only_statistics(folder: Path) -> Path:
    found = sorted(folder.glob(f"assets/**/{STATISTICS}"))
    if len(found) != 1:
        choices = ", ".join(str(path.parent.relative_to(folder)) for path in found) or "none"
        raise UserError(f"{folder} needs one assets/ID/{STATISTICS}, and has {choices}; name the file with --stats.")
    return found[0]
