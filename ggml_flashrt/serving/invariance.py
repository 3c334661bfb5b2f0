"""The settings that break the invariant level where the overlay cannot see it. It names stock's nodes itself."""

import shlex
from collections.abc import Iterator, Sequence

from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.outline import setting
from ggml_flashrt.serving.settings import Settings, as_flags

INVARIANT = "GGML_FLASHRT_INVARIANT"


def broken_by(settings: Settings, model: Model | None, on_cpu: Sequence[str]) -> Iterator[str]:
    """A warning for each. `on_cpu` names the settings that keep work on the CPU."""
    for name in on_cpu:
        flags = shlex.join(as_flags(settings, name))
        yield f"Warning: {INVARIANT} cannot hold, since {flags} keeps work on the CPU."
    slots = settings.get("--parallel", "-1").strip()
    # Slots that the server counts itself always share their cache.
    if slots.startswith("-") or (slots != "1" and settings.get("--kv-unified") == "1"):
        yield f"Warning: {INVARIANT} may not hold while slots share a cache; give -np N, without --kv-unified."
    if model and setting(model, "attention.sliding_window") and "--swa-full" not in settings:
        yield f"Warning: {INVARIANT} may not hold once the sliding window has wrapped around; give --swa-full."
