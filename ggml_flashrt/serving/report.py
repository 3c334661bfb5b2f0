"""What `serve` says at its start: that FlashRT is on, and which settings cost it windows."""

import shlex
from collections.abc import Iterator, Mapping
from functools import partial

from ggml_flashrt import __version__
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds, library_path
from ggml_flashrt.host.matching import target_gpu
from ggml_flashrt.host.mirror import fingerprint, list_files
from ggml_flashrt.host.process import ProcessFailed, call_in_environment
from ggml_flashrt.host.rig import DISABLE_ALL, OFF_LIST
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.serving.invariance import INVARIANT, broken_by
from ggml_flashrt.serving.memory import file_state, remembered
from ggml_flashrt.serving.placement import kept_on_cpu
from ggml_flashrt.serving.settings import Settings, as_flags, is_download
from ggml_flashrt.serving.survey import Survey, graph_settings, lora_paths, survey

VERSION = f"ggml-flashrt {__version__}"
WINDOW_OFF = "GGML_FLASHRT_NO_"
MATCHER_SWITCHES = ("FRT_", WINDOW_OFF, OFF_LIST, INVARIANT)
NO_FUSION = "GGML_CUDA_DISABLE_FUSION"
STREAMS = "GGML_CUDA_GRAPH_OPT"


def describe_start(
    builds: Builds, model: Model | None, settings: Settings, environment: Mapping[str, str]
) -> Iterator[str]:
    """One line, and then any warnings. `environment` is the server's, and `builds` has a GPU."""
    on = {name for name, value in environment.items() if value not in ("", "0")}
    start = f"{VERSION} on {', '.join(device.name for device in builds.devices)}"
    if stopping := sorted(on & {DISABLE_ALL, NO_FUSION}):
        yield f"{start}: no window runs; turned off: every window, by {' and '.join(stopping)}."
        return
    groups, on_cpu = graph_settings(settings), kept_on_cpu(settings, model)
    if model:
        found = _recall_survey(builds, model, groups, environment)
    else:
        why = "the server downloads it" if is_download(settings) else "this is a router"
        found = Survey(share=why, lost=[])
    if isinstance(found["share"], str):
        share = f"the share of the model that windows take is not known, as {found['share']}"
    else:
        share = f"windows take {'at most ' if on_cpu else ''}{found['share']:.0%} of a token's weight bytes"
    off = sorted(name.removeprefix(WINDOW_OFF).lower() for name in on if name.startswith(WINDOW_OFF))
    off += environment[OFF_LIST].split(",") if OFF_LIST in on else []
    yield f"{start}: {share}; turned off: {', '.join(off) or 'nothing'}."

    for group, lost in zip(groups, found["lost"], strict=False):
        if lost:
            yield f"Warning: {shlex.join(as_flags(group, *group))} loses windows: {', '.join(lost)}."
    for name in on_cpu:
        yield f"Warning: {shlex.join(as_flags(settings, name))} keeps work on the CPU, where no window runs."
    if environment.get(STREAMS) == "1":
        yield f"Warning: {STREAMS}=1 loses windows: qkv, qkrope."
    if INVARIANT in on:
        yield from broken_by(settings, model, on_cpu)


def _recall_survey(builds: Builds, model: Model, groups: list[Settings], environment: Mapping[str, str]) -> Survey:
    """Nothing in it may stop the server."""
    if not (gpu := target_gpu()):
        return Survey(share=0, lost=[])

    def ask() -> Survey:
        without_gpu = {**environment, **library_path(builds.flashrt), "CUDA_VISIBLE_DEVICES": ""}
        return call_in_environment(without_gpu, partial(survey, builds, model.files[0], gpu, groups)).result

    switches = sorted(item for item in environment.items() if item[0].startswith(MATCHER_SWITCHES))
    try:
        files = [file_state(file) for file in (*model.files, *(path for group in groups for path in lora_paths(group)))]
        key = files, fingerprint(list_files(builds.flashrt)), gpu, groups, switches
        return remembered("share", key, ask)
    except (ProcessFailed, UserError, OSError) as error:
        return Survey(share=f"asking the matchers failed: {error}", lost=[])
