"""The identity check of one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggml_flashrt.checks.identity.cases import Case
from ggml_flashrt.checks.identity.diagnosis import find_culprit, measure_difference
from ggml_flashrt.checks.identity.job import Job, Trace
from ggml_flashrt.checks.identity.promise import Promise, promises
from ggml_flashrt.checks.identity.runner import EXACT_SWITCHES, run_both
from ggml_flashrt.checks.identity.verdict import CaseResult, judge
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.host.matching import Batch
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model

# Generous estimates of a worker's device memory beside the weights.
FIXED_BYTES = 2 << 30
BYTES_A_CACHED_TOKEN = 200_000
BYTES_A_BATCH_TOKEN = 1_500_000
MOST_MATCHED_TOKENS = 160  # larger batches have the same windows, and their graphs take gigabytes


@dataclass(frozen=True)
class IdentityOptions:
    text: str | None = None
    expect: tuple[str, ...] | None = None  # replaces the windows that the matchers promise at one token
    bisect: bool = False
    serial: bool = False
    cache: KvCache = F16_CACHE


def check_identity(rig: Rig, model: Model, cases: Sequence[Case], options: IdentityOptions) -> list[CaseResult]:
    if options.expect is not None:
        _require_expectable(rig, cases, options.expect)
    job = Job(model.files[0], tuple(cases), options.text, cache=options.cache)
    side_by_side = not options.serial and 2 * _worker_bytes(model, cases) < rig.builds.free_device_bytes
    notice(f"Comparing the logits of {job.model}")
    traces = run_both(rig, job, side_by_side)
    results = [
        _judge(job, case, promise, options.expect if case.step == 1 else None, *pair)
        for case, promise, pair in zip(cases, _promises(rig, job, traces), traces, strict=True)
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


def _require_expectable(rig: Rig, cases: Sequence[Case], names: Sequence[str]) -> None:
    exact = [window.name for window in rig.windows if window.level == "exact"]
    if unknown := [name for name in names if name not in exact]:
        raise UserError(f"there is no window named {unknown[0]} at the exact level; choose from {', '.join(exact)}.")
    if names and all(case.step > 1 for case in cases):
        raise UserError("--expect is for cases of one token a batch; add one, such as --case decode, or leave it out.")


def _promises(rig: Rig, job: Job, traces: Sequence[tuple[Trace, Trace]]) -> list[Promise]:
    if all(flashrt.error for _, flashrt in traces):  # a build that cannot load the model is wrong, and not bad input
        return [Promise() for _ in traces]
    batches = [_batch(case) for case in job.cases]
    distinct = sorted(set(batches))
    promised = promises(rig, job.model, distinct, EXACT_SWITCHES, job.cache)
    return [promised[distinct.index(batch)] for batch in batches]


def _batch(case: Case) -> Batch:
    tokens = min(case.step, case.positions, MOST_MATCHED_TOKENS)
    return tokens, min(case.sequences, tokens)


def _judge(
    job: Job, case: Case, promise: Promise, expect: Sequence[str] | None, stock: Trace, flashrt: Trace
) -> CaseResult:
    declined = promise.withdrawn(flashrt.fired, flashrt.declines)
    expected = [window for window in promise.windows if window not in declined] if expect is None else list(expect)
    result = judge(str(job.model), case, expected, stock, flashrt)
    return replace(result, declined=declined, weight_share=promise.share(flashrt.fired))


def _worker_bytes(model: Model, cases: Sequence[Case]) -> int:
    largest_case = max(case.tokens * BYTES_A_CACHED_TOKEN + case.ubatch * BYTES_A_BATCH_TOKEN for case in cases)
    return model.file_bytes + FIXED_BYTES + largest_case
