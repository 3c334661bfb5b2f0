"""Judging FlashRT's logits, on the prefill and the decode path, against those of a 16-bit model."""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from ggml_flashrt.checks.quality.distance import is_finite, kl_divergence, log_perplexity, measure
from ggml_flashrt.checks.quality.verdict import Judgement, format_judgement, judge
from ggml_flashrt.checks.quality.worker import Job, save_logits
from ggml_flashrt.checks.soundness import require_varied
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts, format_counts


@dataclass(frozen=True)
class PathResult:
    context: int
    positions: int
    step: int
    judgement: Judgement
    log_perplexity: dict[str, float]
    fired: dict[str, int]


@dataclass(frozen=True)
class _Output:
    tokens: np.ndarray
    logits: np.ndarray
    fired: dict[str, int]


def judge_logits(rig: Rig, prefill: Job, reference_model: Path) -> list[PathResult]:
    """`prefill` is the job on the prefill path. The others differ from it in model or step."""
    jobs = (prefill, replace(prefill, step=1))
    with tempfile.TemporaryDirectory() as scratch:
        reference = _run(rig, rig.builds.stock, replace(prefill, model=reference_model), scratch)
        stock = [_run(rig, rig.builds.stock, job, scratch) for job in jobs]
        if reference.logits.shape != stock[0].logits.shape or not np.array_equal(reference.tokens, stock[0].tokens):
            raise UserError(f"{reference_model} has another vocabulary; give the model that {prefill.model} came from.")
        yardstick = measure(stock[0].logits, stock[1].logits, kl_divergence)[0].loss
        next_tokens = reference.tokens[-prefill.positions :]
        results = []
        for job, baseline in zip(jobs, stock, strict=True):
            candidate = _run(rig, rig.builds.flashrt, job, scratch)
            judgement = judge(reference.logits, baseline.logits, candidate.logits, kl_divergence, yardstick)
            sides = {"reference": reference.logits, "baseline": baseline.logits, "candidate": candidate.logits}
            scores = {name: log_perplexity(logits, next_tokens) for name, logits in sides.items() if is_finite(logits)}
            results.append(PathResult(job.context, job.positions, job.step, judgement, scores, candidate.fired))
        return results


def format_result(result: PathResult) -> str:
    path = "Decode" if result.step == 1 else f"Prefill in batches of {result.step}"
    with np.errstate(over="ignore"):
        perplexities = ", ".join(f"{name} {np.exp(score):.6g}" for name, score in result.log_perplexity.items())
    return (
        f"{path}, the last {result.positions:,} of {result.context:,} positions\n\n"
        f"{format_judgement(result.judgement, 'KL divergence')}\nPerplexity: {perplexities}\n"
        f"Fired: {format_counts(result.fired) if result.fired else 'none, so only the fallback was judged'}"
    )


def _run(rig: Rig, build: Path, job: Job, scratch: str) -> _Output:
    notice(f"  {build.name}: {job.model.name}, context {job.context:,}, {job.step} a batch")
    out, is_stock = Path(tempfile.mkdtemp(dir=scratch), "logits"), build == rig.builds.stock
    try:
        done = call_in_process(rig, build, partial(save_logits, job, out), STATS_ON)
    except UserError as error:
        if is_stock:
            advice = "Smaller --contexts or --positions, or another text or model, may help."
            raise UserError(f"with {job.model}, {error.message} {advice}") from error
        # Stock could, so this is a failed gate.
        raise click.ClickException(f"FlashRT cannot run {job.model}: {error.message}") from error
    logits = np.memmap(out, np.float32, "r").reshape(job.positions, -1)
    if is_stock and not is_finite(logits):
        raise UserError(f"stock's logits for {job.model} are not finite; use another model.")
    if is_stock:
        require_varied(logits, job.model)
    return _Output(done.result, logits, fire_counts(done.log))
