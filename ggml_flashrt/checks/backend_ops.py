"""The host's own operator tests, run on the patched build against the CPU backend."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tabulate import tabulate

from ggml_flashrt.console import notice
from ggml_flashrt.host.rig import Rig, describe_exit
from ggml_flashrt.host.stats import STATS_ON, fire_counts, format_counts

WINDOW_OF = {"MUL_MAT": "matvec", "MUL_MAT_ID": "matvec_id"}
NO_CACHE = {"GGML_CUDA_FLASHRT_NO_CACHE": "1"}
COLOUR = re.compile(r"\x1b\[[\d;]*m")
CASE_LINE = re.compile(r"  (\w+\(.*\)): .*?(OK|FAIL|not supported)")
DEVICE_BYTES_A_RUN = 16 << 30  # generous: a few of the host's cases hold tensors of several GB


@dataclass(frozen=True)
class OperatorResult:
    operator: str
    no_cache: bool
    cases: int
    nvfp4_cases: int
    fired: dict[str, int]  # a case computes its graph once, so these count the cases that a window took
    problems: list[str]


def read_cases(output: str) -> list[tuple[str, bool]]:
    """Each case that test-backend-ops ran, and whether it passed."""
    found = CASE_LINE.findall(COLOUR.sub("", output))
    return [(case, verdict == "OK") for case, verdict in found if verdict != "not supported"]


def check_operators(rig: Rig, operators: Sequence[str], nvfp4_only: bool) -> list[OperatorResult]:
    """Test each operator with and without the overlay's cache: the program reuses addresses quickly."""
    device = rig.builds.require_gpu("the operator check")
    arguments = ["test", "-b", device.backend, *(["-p", "nvfp4"] if nvfp4_only else [])]
    with ThreadPoolExecutor(max(1, device.free_bytes // DEVICE_BYTES_A_RUN)) as pool:
        runs = [pool.submit(_run, rig, arguments, name, no_cache) for name in operators for no_cache in (False, True)]
        return [run.result() for run in runs]


def _run(rig: Rig, arguments: Sequence[str], operator: str, no_cache: bool) -> OperatorResult:
    notice(f"Testing {operator}{' with no cache' if no_cache else ''}")
    switches = STATS_ON | (NO_CACHE if no_cache else {})
    done = rig.run(rig.builds.flashrt, "test-backend-ops", [*arguments, "-o", operator], switches)
    cases = read_cases(done.stdout)
    fired = fire_counts(done.stderr)
    nvfp4_cases = sum("nvfp4" in case for case, _ in cases)

    problems = [f"failed {case}" for case, passed in cases if not passed]
    if done.returncode != 0 and not problems:
        problems.append(f"test-backend-ops ended early: {describe_exit(done.returncode, done.stderr)}")
    if not nvfp4_cases:
        problems.append("no NVFP4 case ran")
    window = WINDOW_OF.get(operator)
    if not (window in fired if window else fired):
        problems.append(f"{window} took no case" if window else "no window took a case")
    return OperatorResult(operator, no_cache, len(cases), nvfp4_cases, fired, problems)


def format_operators(results: Sequence[OperatorResult]) -> str:
    rows = [
        (
            result.operator,
            "off" if result.no_cache else "on",
            result.cases,
            result.nvfp4_cases,
            format_counts(result.fired),
            "FAIL" if result.problems else "pass",
        )
        for result in results
    ]
    table = tabulate(rows, ("operator", "cache", "cases", "NVFP4 cases", "taken by", "verdict"), "github")
    problems = dict.fromkeys(f"{result.operator}: {problem}" for result in results for problem in result.problems)
    return "\n".join([table, *problems])
