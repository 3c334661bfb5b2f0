"""One sweep's outcome, for JSON and as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from ggml_flashrt.bench.served.legs import LegResult
from ggml_flashrt.bench.served.loads import Sweep
from ggml_flashrt.bench.served.verdict import LoadResult, find_problems, is_exact, summarize
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import format_counts


@dataclass(frozen=True)
class SweepReport:
    name: str
    flags: tuple[str, ...]
    legs: list[str]
    fired: list[dict[str, int]]  # in each leg
    loads: list[LoadResult]
    problems: list[str]


def report_sweep(rig: Rig, sweep: Sweep, results: Sequence[LegResult], window: str | None) -> SweepReport:
    """Speedups are left out with no GPU, and after any problem."""
    problems = list(find_problems(results, is_exact(rig)))
    if window and window not in results[0].fired:
        problems.append(f"{window} never fired, so turning it off shows nothing")
    loads = [summarize(results, load, bool(rig.builds.devices) and not problems) for load in sweep.loads]
    names, fired = [result.leg.name for result in results], [result.fired for result in results]
    return SweepReport(sweep.name, sweep.flags, names, fired, loads, problems)


def format_sweep(report: SweepReport) -> str:
    parts = [f"Sweep of {report.name}: llama-server {' '.join(report.flags)}"]
    parts += [_format_load(result, report.legs) for result in report.loads]
    parts.append(f"Fired in legs 1 and 2: {'; '.join(map(format_counts, report.fired[:2]))}")
    return "\n\n".join(parts + [f"Problem: {problem}." for problem in report.problems])


def _format_load(result: LoadResult, legs: Sequence[str]) -> str:
    load = result.load
    title = f"{load} in, {load.generated} out; P50 of {load.requests} requests after {load.warmups} warm-ups"
    if result.equal_tokens is not None:
        title += f"; {result.equal_tokens} with equal greedy tokens in all legs"
    rows = [
        [f"{figure.metric}, {figure.unit}", *(f"{value:,.1f}" for value in figure.legs)]
        + ([] if figure.speedup is None else [f"{figure.speedup:.2f}x", str(figure.verdict)])
        for figure in result.figures
    ]
    headers = ["", *legs, "speedup", "verdict"][: len(rows[0])]
    return f"{title}\n\n{tabulate(rows, headers, 'pipe', disable_numparse=True, stralign='right')}"
