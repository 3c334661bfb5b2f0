"""The pins gate: the structures and the host are those that were released, and the patches apply."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.binding import binding_dir
from ggml_flashrt.host.mirror import list_files
from ggml_flashrt.host.patches import apply_patches, host_patches
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.tools import require


@dataclass(frozen=True)
class Host:
    commit: str
    sha256: str


@dataclass(frozen=True)
class Pins:
    host: Host
    structures: dict[str, int]  # their versions


def check_pins(rig: Rig, pins: Pins) -> Iterator[str]:
    versions = {window.name: window.version for window in rig.windows}
    for name in versions | pins.structures:
        if name not in pins.structures:
            yield f"{name} is in the catalog but not pinned"
        elif name not in versions:
            yield f"{name} is pinned but not in the catalog"
        elif versions[name] != pins.structures[name]:
            yield f"{name} is pinned at version {pins.structures[name]}, but the catalog has {versions[name]}"

    pin = read_pin()
    for key, pinned in asdict(pins.host).items():
        if getattr(pin, key) != pinned:
            yield f"the host's {key} is pinned as {pinned}, but hosts/llama.cpp/PIN has {getattr(pin, key)}"
    for build in (rig.builds.stock, rig.builds.flashrt):
        done = rig.run(build, "llama-server", ["--version"], {})
        if pins.host.commit not in done.stdout + done.stderr:
            yield f"the {build.name} llama-server does not report commit {pins.host.commit}"

    require("patch", "patch")  # its absence is no failure of the patches
    pristine = list_files(binding_dir(rig.builds) / pin.tree)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            apply_patches(pristine, host_patches(), Path(scratch))
        except UserError as error:
            yield error.message
