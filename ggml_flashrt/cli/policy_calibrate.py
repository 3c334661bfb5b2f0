"""The command that finds a policy's static FP8 scales."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ggml_flashrt.calibration.calibrator import HELD_OUT_SAMPLES
from ggml_flashrt.calibration.fidelity import FP8_TO_MODEL, TARGET_COSINE
from ggml_flashrt.calibration.samples import spread
from ggml_flashrt.calibration.scales import Calibration
from ggml_flashrt.calibration.spec import format_spec
from ggml_flashrt.cli.calibrate import scale_options
from ggml_flashrt.cli.options import PATH, build_options
from ggml_flashrt.cli.policy_options import robot_options, tokens_option
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.policy.dataset import DataSet
from ggml_flashrt.policy.file import PolicyFile, open_policy_file
from ggml_flashrt.policy.inputs import Observation
from ggml_flashrt.policy.library import TARGETS
from ggml_flashrt.policy.observations import TASKS, blank_observation
from ggml_flashrt.policy.procedure import place_of
from ggml_flashrt.policy.robots import Robot, fit_robot
from ggml_flashrt.policy.runtime import Policy
from ggml_flashrt.policy.wire import read_messages


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", "path", type=PATH, required=True, help="The policy's GGUF.")
@click.option("--data", type=PATH, metavar="DIR", help="A LeRobot data set.")
@click.option("--observations", type=PATH, metavar="FILE", help="Recorded messages.")
@click.option("--prompt", metavar="TEXT", help="With neither, the prompt that goes with zero images.")
@click.option("-n", "--samples", type=click.IntRange(1, 4096), default=8, metavar="N", help="How many frames to run.")
@robot_options
@tokens_option
@scale_options
@build_options
def calibrate(
    request: BuildRequest,
    path: Path,
    data: Path | None,
    observations: Path | None,
    prompt: str | None,
    samples: int,
    robot: str | None,
    cameras: tuple[str, ...],
    chunk: int | None,
    threads: int | None,
    tokens: int | None,
    folder: Path | None,
    table: bool,
    **options: Any,
) -> None:
    """Find static FP8 scales, and measure what they do to the actions.

    `policy serve --fp8` uses the result. Without a Hopper GPU, FP8 is emulated on the CPU, which is slow.
    """
    if sum(source is not None for source in (data, observations, prompt)) > 1:
        raise UserError("--data, --observations and --prompt each say what to calibrate on; give one of them.")
    file = open_policy_file(path)
    fitted = fit_robot(file, robot, cameras)
    if data:
        seen, unseen = _from_data_set(data, file, fitted, samples)
    elif observations:
        seen, unseen = _from_messages(observations, samples)
    else:
        seen, unseen = [blank_observation(file, fitted, TASKS[0] if prompt is None else prompt)], []
    build = ensure_builds(request, TARGETS).flashrt
    with Policy(
        path, robot, cameras=cameras, chunk=chunk, threads=threads, build=build, max_tokens=tokens, folder=folder
    ) as policy:
        calibration = policy.calibrate(seen, max_samples=samples, held_out=unseen or None, **options)
        if table:
            click.echo(format_spec(policy.precision_spec) + "\n")
        verb = "Reused" if policy.calibrator.from_cache else "Wrote"
        source = _frames(len(seen)) if data or observations else "zero images"
        click.echo(
            f"{verb} {policy.calibrator.path}: scales for {len(calibration.weight_scales)} weights, from {source}"
        )
    for line in _report(calibration, f"{_frames(len(unseen))} held out" if unseen else "the samples with other noise"):
        click.echo(line)
    if calibration.fidelity[FP8_TO_MODEL].least_cosine < TARGET_COSINE:
        notice(f"Warning: a cosine is below {TARGET_COSINE}; try more frames, or --keep.")


def _from_data_set(
    root: Path, file: PolicyFile, robot: Robot, count: int
) -> tuple[list[Observation], list[Observation]]:
    data = DataSet(root, file, robot)
    notice("Cameras: " + ", ".join(key if key == own else f"{key} as {own}" for own, key in data.cameras.items()))
    frames = data.choose(count)
    return data.read(frames), data.read(data.choose(HELD_OUT_SAMPLES, frames))


def _from_messages(path: Path, count: int) -> tuple[list[Observation], list[Observation]]:
    """Evenly spaced. The file is read twice, since it may not fit in memory."""
    numbers = range(sum(1 for _ in read_messages(path)))
    seen = set(spread(numbers, count))
    left = [number for number in numbers if number not in seen]
    unseen = set(spread(left, HELD_OUT_SAMPLES) if left else ())
    read = {number: message for number, message in enumerate(read_messages(path)) if number in seen or number in unseen}
    return [read[number] for number in sorted(seen)], [read[number] for number in sorted(unseen)]


def _frames(count: int) -> str:
    return f"{count} frame{'s' * (count > 1)}"


def _report(calibration: Calibration, held_out: str) -> Iterator[str]:
    yield f"In FP8: {len(calibration.in_fp8)} weights, {calibration.fp8_share:.1%} of the work outside vision"
    yield f"Kept in 16 bits, because they would spoil the actions: {len(calibration.kept_in_16_bits)}"
    layers = defaultdict(list)
    for layer, role in dict.fromkeys(map(place_of, calibration.kept_in_16_bits)):
        layers[role].append(str(layer))
    yield from (f"  {role} of layer{'s' * (len(found) > 1)} {', '.join(found)}" for role, found in layers.items())
    yield f"Not covered (other weight types and odd shapes): {len(calibration.not_covered)}"
    figures = calibration.fidelity[FP8_TO_MODEL]
    yield f"\nAgainst the same file without FP8, on {held_out}:"
    yield f"Cosine of an action dimension: {figures.cosine:.5f} in the mean, and {figures.least_cosine:.5f} at least"
    yield f"Largest difference in a normalised action: {figures.largest_difference:.3g}"
    yield f"Saturated input values: {sum(calibration.saturated.values()):,}"
