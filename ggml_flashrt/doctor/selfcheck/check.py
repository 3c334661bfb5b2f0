"""The self-check as `serve` and `doctor` run it."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from ggml_flashrt.console import notice
from ggml_flashrt.doctor.selfcheck.blame import Search, Verdict
from ggml_flashrt.doctor.selfcheck.outcome import CouldNotRun
from ggml_flashrt.doctor.selfcheck.record import Key, Record, make_key, make_record, recall, remember
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import DISABLE_ALL, INVARIANT, MMA_PREFILL, STAND_IN, Rig

LEAST_FREE_BYTES = 1 << 30  # with less, stock may fit where the windows' scratch does not
OBEYED = (DISABLE_ALL, INVARIANT, MMA_PREFILL)


def users_rig(builds: Builds) -> Rig:
    """What the user has turned off stays off, since it may be what hangs this GPU. So does their choice of kernels."""
    kept = [name for name in os.environ if name.startswith("GGML_FLASHRT_NO_") or name in OBEYED]
    settings = {name: "1" for name in kept if os.environ[name] not in ("", "0")}
    if os.environ.get("GGML_CUDA_PDL") == "0":
        settings["GGML_CUDA_PDL"] = "0"
    if os.environ.get(STAND_IN, "") not in ("", "0"):
        settings[STAND_IN] = os.environ[STAND_IN]
    return Rig(builds, settings)


def run_self_check(rig: Rig, key: Key, search: Search) -> Record:
    """Check anew and remember the result, or raise CouldNotRun."""
    from ggml_flashrt.doctor.selfcheck.attempt import Bench  # slow to import, and most starts recall a result

    devices = replace(rig.builds).devices  # listed anew, for what is free now
    if (free := min((device.free_bytes for device in devices), default=0)) < LEAST_FREE_BYTES:
        raise CouldNotRun(f"a GPU has only {free >> 20} MiB free, and it needs {LEAST_FREE_BYTES >> 20}")
    notice("Checking the windows on this GPU with tiny models.")
    with tempfile.TemporaryDirectory() as folder:
        search.run(Bench(rig, Path(folder)).attempt)
    record = make_record(rig, key, search.verdict)
    try:
        remember(record)
    except (UserError, OSError) as error:
        notice(f"The self-check's result is not remembered: {error}")
    return record


def guard_switches(builds: Builds) -> dict[str, str]:
    """The variables that keep a server away from what fails here. Nothing in the check may stop that server."""
    rig = users_rig(builds)
    if DISABLE_ALL in rig.settings:
        return {}
    search = None
    try:
        key, search = make_key(rig), Search(rig.windows)
        record = recall(rig, key) or run_self_check(rig, key, search)
        verdict = _announce(record)
    except Exception as error:
        notice(f"The self-check could not run to its end, and runs again at the next start: {error}")
        if search is None:
            return {}
        verdict = search.verdict
    return turn_off(rig, verdict)


def checked_switches(builds: Builds) -> dict[str, str]:
    """All the variables under which the check holds, the user's own included. It must run to its end."""
    builds.require_gpu("the self-check")
    rig = users_rig(builds)
    if DISABLE_ALL in rig.settings:
        return dict(rig.settings)
    key = make_key(rig)
    try:
        record = recall(rig, key) or run_self_check(rig, key, Search(rig.windows))
    except CouldNotRun as error:
        raise UserError(f"the self-check could not run to its end: {error}; mend that and try again.") from error
    return {**rig.settings, **turn_off(rig, _announce(record))}


def _announce(record: Record) -> Verdict:
    notice(
        f"Self-check: {len(record.passed)} windows passed, {len(record.not_checked)} not checked. "
        "`ggml-flashrt doctor` lists them."
    )
    return record.verdict


def turn_off(rig: Rig, verdict: Verdict) -> dict[str, str]:
    for name, fault in verdict.failed.items():
        notice(f"Self-check: turned off {name}, because a run {fault}.")
    return dict.fromkeys(verdict.switches(rig.windows), "1")
