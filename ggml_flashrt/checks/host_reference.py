"""The host-reference check of one model."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ggml_flashrt.checks.reference_lines import Findings, RunResult
from ggml_flashrt.checks.reference_runs import (
    ATTENTION_WINDOW,
    Run,
    attention_run,
    due_windows,
    has_stock_yardstick,
    perplexity_run,
)
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig, describe_exit
from ggml_flashrt.models.inspect import Model

CHARACTERS_A_TOKEN = 16  # generous
CANNOT_START = re.compile(r"unable to load model|failed to create (the llama_)?context")
TOO_FEW_TOKENS = "you need at least"


def check_reference(
    rig: Rig, model: Model, text: str, ubatches: Sequence[int], context: int, sequences: Sequence[int]
) -> list[RunResult]:
    """Check the windows at each ubatch size, then attention at each number of sequences."""
    rig.builds.require_gpu("the host reference")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "text.txt")
        length = 2 * context * CHARACTERS_A_TOKEN  # llama-perplexity wants two contexts of tokens
        file.write_text((text * (length // len(text) + 1))[:length], encoding="utf-8")
        due, attends = due_windows(rig, model, ubatches, context, attention=bool(sequences))
        runs = [
            perplexity_run(model, file, size, context, windows) for size, windows in zip(ubatches, due, strict=True)
        ]
        if attends:
            against_stock = any(map(has_stock_yardstick, attends))
            runs += [attention_run(model, sequences, unified, against_stock) for unified in (False, True)]
        elif sequences:
            notice(f"The check of attention does not run, as {ATTENTION_WINDOW} takes none of this model's.")
        results = []
        for number, run in enumerate(runs, 1):
            notice(f"[{number}/{len(runs)}] {run.program}: {run.name}")
            results.append(_watch(rig, run))
        return results


def _watch(rig: Rig, run: Run) -> RunResult:
    """Run the program until it ends, or has nothing more to tell."""
    findings, log, stopped = Findings(run), "", False
    with subprocess.Popen(
        [rig.builds.flashrt / run.program, *run.arguments],
        env=rig.environment(rig.builds.flashrt, run.switches),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                log += line
                findings.read(line)
                if findings.complete and not stopped:
                    stopped = True
                    process.terminate()  # the loop still reads what the pipe holds
            status = process.wait()
        finally:
            process.kill()
    rig.show(log)
    if TOO_FEW_TOKENS in log:
        raise UserError("the text has too few tokens for its length; give ordinary prose or code with -f.")
    if CANNOT_START.search(log):
        raise UserError(
            f"{run.program} could not start: {describe_exit(status, log)}; use smaller sizes or another model."
        )
    crashed = status != 0 and not (stopped and status == -signal.SIGTERM)
    return findings.judge(describe_exit(status, log) if crashed else None)
