"""Judging FlashRT's logits, on the prefill and the decode path, against those of a 16-bit model."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np

from ggml_flashrt.checks.quality.distance import is_finite, kl_divergence, log_perplexity, measure
from ggml_flashrt.checks.quality.verdict import Judgement, format_judgement, judge
from ggml_flashrt.checks.quality.worker import Job
from ggml_flashrt.checks.rig import Rig, describe_exit
from ggml_flashrt.checks.stats import STATS_ON, fire_counts, format_counts
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError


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
    """`prefill` is stock's job on the prefill path. The others differ from it in model, step or build."""
    jobs = (prefill, replace(prefill, step=1))
    with tempfile.TemporaryDirectory() as scratch:
        reference = _run(rig, replace(prefill, model=reference_model), scratch)
        stock = [_run(rig, job, scratch) for job in jobs]
        if reference.logits.shape != stock[0].logits.shape or not np.array_equal(reference.tokens, stock[0].tokens):
            raise UserError(f"{reference_model} has another vocabulary; give the model that {prefill.model} came from.")
        yardstick = measure(stock[0].logits, stock[1].logits, kl_divergence)[0].loss
        next_tokens = reference.tokens[-prefill.positions :]
        results = []
        for job, baseline in zip(jobs, stock, strict=True):
            candidate = _run(rig, replace(job, build=rig.builds.flashrt), scratch)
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


def _run(rig: Rig, job: Job, scratch: str) -> _Output:
    notice(f"  {job.build.name}: {job.model.name}, context {job.context:,}, {job.step} a batch")
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "job").write_bytes(pickle.dumps(job))
    environment = rig.environment(job.build, STATS_ON) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", Job.__module__, str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    rig.show(done.stderr)
    is_stock = job.build == rig.builds.stock
    if done.returncode != 0:
        problem = f"cannot run {job.model}: {describe_exit(done.returncode, done.stderr)}"
        if is_stock:
            raise UserError(f"stock {problem}; use smaller --contexts or --positions, or another text or model.")
        raise click.ClickException(f"FlashRT {problem}.")  # stock could, so this is a failed gate
    logits = np.memmap(folder / "logits", np.float32, "r").reshape(job.positions, -1)
    if is_stock and not is_finite(logits):
        raise UserError(f"stock's logits for {job.model} are not finite; use another model.")
    return _Output(np.load(folder / "tokens.npy"), logits, fire_counts(done.stderr))
