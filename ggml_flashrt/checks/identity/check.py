"""The identity check of one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggml_flashrt.checks.identity.cases import Case
from ggml_flashrt.checks.identity.diagnosis import find_culprit, measure_difference
from ggml_flashrt.checks.identity.expected import expected_prefill_windows, expected_windows
from ggml_flashrt.checks.identity.job import Job
from ggml_flashrt.checks.identity.runner import run_both
from ggml_flashrt.checks.identity.verdict import CaseResult, judge
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model

# Generous estimates of a worker's device memory beside the weights.
FIXED_BYTES = 2 << 30
BYTES_A_CACHED_TOKEN = 200_000
BYTES_A_BATCH_TOKEN = 1_500_000
LEAST_PREFILL_TOKENS = 129


@dataclass(frozen=True)
class IdentityOptions:
    text: str | None = None
    expect: tuple[str, ...] | None = None  # replaces the windows that the model's tensors call for
    bisect: bool = False
    serial: bool = False


def check_identity(rig: Rig, model: Model, cases: Sequence[Case], options: IdentityOptions) -> list[CaseResult]:
    expected = [_expected(rig, model, options, case) for case in cases]
    job = Job(model.files[0], tuple(cases), options.text)
    side_by_side = not options.serial and 2 * _worker_bytes(model, cases) < rig.builds.free_device_bytes
    notice(f"Comparing the logits of {job.model}")
    results = [
        judge(str(job.model), case, windows, stock, flashrt)
        for case, windows, (stock, flashrt) in zip(cases, expected, run_both(rig, job, side_by_side), strict=True)
    ]
    # Each diagnosis loads the model again, and one fault usually spoils many cases, so explain only the first.
    for result in results:
        if result.first_mismatch is not None:
            notice(f"Measuring the difference in {result.case.name}")
            rerun = replace(job, cases=(result.case,), stop_at=result.first_mismatch - result.case.depth)
            ((stock, flashrt),) = run_both(rig, rerun, side_by_side)
            if stock.row is not None and flashrt.row is not None:
                result.difference = measure_difference(stock.row, flashrt.row)
            if options.bisect and stock.hashes != flashrt.hashes:
                result.culprit = find_culprit(rig, rerun, stock)
            break
    return results


def _expected(rig: Rig, model: Model, options: IdentityOptions, case: Case) -> list[str]:
    if case.step > 1:
        is_prefill = rig.builds.devices and min(case.step, case.positions) >= LEAST_PREFILL_TOKENS
        return expected_prefill_windows(model, rig.switched_off()) if is_prefill else []
    if options.expect is not None:
        known = [window.name for window in rig.windows]
        if unknown := [name for name in options.expect if name not in known]:
            raise UserError(f"there is no window named {unknown[0]}; choose from {', '.join(known)}.")
        return list(options.expect)
    if not rig.builds.devices:
        return []
    return expected_windows(model, rig.switched_off())


def _worker_bytes(model: Model, cases: Sequence[Case]) -> int:
    largest_case = max(case.tokens * BYTES_A_CACHED_TOKEN + case.ubatch * BYTES_A_BATCH_TOKEN for case in cases)
    return model.file_bytes + FIXED_BYTES + largest_case
