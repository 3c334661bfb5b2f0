"""The policy's end-to-end gate: the chunk for a fixed input has the golden's bits, in every process."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml_flashrt.console import notice
from ggml_flashrt.documents import read_document, write_document
from ggml_flashrt.files import require_writable
from ggml_flashrt.gates.golden import describe_setup, require_same
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.judge import LEAST_COSINE, cosines
from ggml_flashrt.policy.trials import Trial

KIND = "policy-golden"


@dataclass(frozen=True)
class ActionGolden:
    actions: list[list[float]]
    from_stock: str  # "yes", or "no" where windows reorder sums
    fired: list[str]
    setup: dict[str, str]  # last, so that a file cut short anywhere is refused


def check_golden(rig: Rig, file: PolicyFile, path: Path) -> Iterator[str]:
    golden = read_document(path, KIND, ActionGolden)
    require_same(path, golden.setup, describe_setup(rig, file.model, []))
    outcome = Trial(file, 1, threads=1).run(rig, rig.builds.flashrt)
    yield from _differences(outcome.actions[0], golden.actions, path.name)
    yield from (f"{file.kind}: {window} never fired" for window in golden.fired if window not in outcome.fired)


def update_golden(rig: Rig, file: PolicyFile, path: Path) -> Iterator[str]:
    """FlashRT must have stock's bits, or stay close to them if a window fired. After a problem nothing is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)
    trial = Trial(file, 1, threads=1)
    stock, flashrt = (trial.run(rig, build) for build in (rig.builds.stock, rig.builds.flashrt))
    unlike = list(_differences(flashrt.actions[0], stock.actions[0].tolist(), "stock"))
    # One chunk is too short for a cosine of each dimension.
    (cosine,) = cosines(flashrt.normalised.reshape(-1, 1), stock.normalised.reshape(-1, 1))
    if unlike and (not flashrt.fired or cosine < LEAST_COSINE):
        yield f"{unlike[0]}; the cosine is {cosine:.6f}"
        return
    setup = describe_setup(rig, file.model, [])
    golden = ActionGolden(flashrt.actions[0].tolist(), "no" if unlike else "yes", list(flashrt.fired), setup)
    write_document(path, KIND, golden)
    notice(f"Wrote {path}")


def _differences(actions: np.ndarray, wanted: list[list[float]], source: str) -> Iterator[str]:
    """The first one."""
    if [len(row) for row in wanted] != [len(row) for row in actions]:
        yield f"the chunk has the shape {actions.shape}, but {source} has another"
        return
    for step, dimension in np.argwhere(actions.view(np.uint32) != np.array(wanted, np.float32).view(np.uint32))[:1]:
        found, recorded = float(actions[step, dimension]), wanted[step][dimension]
        yield f"step {step}, dimension {dimension}: the action is {found}, but {source} has {recorded}"
