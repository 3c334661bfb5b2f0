"""What the command says about a calibration."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple

from tabulate import tabulate

from ggml_flashrt.calibration import fidelity
from ggml_flashrt.calibration.scales import BLOCK_WEIGHT, Calibration
from ggml_flashrt.console import notice

COMPARISONS = {
    fidelity.FP8_TO_MODEL: "FP8, against the model without it",
    fidelity.FP8_TO_REFERENCE: "FP8, against the reference",
    fidelity.MODEL_TO_REFERENCE: "no FP8, against the reference",
}
COLUMNS = ("logits", "cosine", "least", "centered", "largest difference", "KL", "same top token")
FORMATS = ("", ".5f", ".4f", ".5f", ".3g", ".3g", ".1%")


def report_lines(calibration: Calibration, held_out_source: str) -> Iterator[str]:
    yield f"In FP8: {len(calibration.in_fp8)} products, {calibration.fp8_share:.1%} of the blocks' GEMM work"
    yield f"Kept in 16 bits, because they would spoil the logits: {len(calibration.kept_in_16_bits)}"
    yield from _by_role(calibration.kept_in_16_bits)
    yield f"Not covered (the head, routers, experts and other weight types): {len(calibration.not_covered)}"
    positions = calibration.fidelity[fidelity.FP8_TO_MODEL].positions
    yield f"\nMeasured on {positions:,} held-out tokens of {held_out_source}:"
    rows = [(COMPARISONS[name], *astuple(figures)[1:]) for name, figures in calibration.fidelity.items()]
    yield tabulate(rows, COLUMNS, "pipe", floatfmt=FORMATS)
    yield f"Saturated input values: {sum(calibration.saturated.values()):,}"


def shortfalls(calibration: Calibration) -> Iterator[str]:
    if calibration.fidelity[fidelity.FP8_TO_MODEL].cosine < fidelity.TARGET_COSINE:
        yield f"the cosine is below {fidelity.TARGET_COSINE}; try more samples, like the held-out ones, or --keep."
    if calibration.fp8_share < fidelity.TARGET_SHARE:
        yield f"under {fidelity.TARGET_SHARE:.0%} of the work is in FP8, so this model would gain less from it."


def warn_of_shortfalls(calibration: Calibration) -> None:
    for warning in shortfalls(calibration):
        notice(f"Warning: {warning}")


def _by_role(names: Sequence[str]) -> Iterator[str]:
    blocks = defaultdict(list)
    for name in names:
        block, role = BLOCK_WEIGHT.findall(name)[0]
        blocks[role].append(block)
    return (f"  {role} of block{'s' * (len(found) > 1)} {', '.join(found)}" for role, found in sorted(blocks.items()))
