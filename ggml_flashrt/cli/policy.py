"""The `policy` commands."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from tabulate import tabulate

from ggml_flashrt.calibration.fidelity import TARGET_COSINE
from ggml_flashrt.calibration.serving import require_calibration
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import (
    NO_GPU,
    PATH,
    POSITIVE,
    SETTING,
    CheckOptions,
    build_options,
    require_known_switches,
)
from ggml_flashrt.cli.policy_calibrate import calibrate
from ggml_flashrt.cli.policy_options import chunk_option, form_options, robot_options, trial_options
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.driver import only_hoppers
from ggml_flashrt.policy.checkpoint.convert import convert_checkpoint
from ggml_flashrt.policy.compare import Change, compare_policy, format_legs
from ggml_flashrt.policy.file import KINDS, PolicyFile, open_policy_file
from ggml_flashrt.policy.judge import LEAST_COSINE, cosines
from ggml_flashrt.policy.library import TARGETS, WITH_STOCK
from ggml_flashrt.policy.processing import STATE_FORMS
from ggml_flashrt.policy.runtime import Policy
from ggml_flashrt.policy.server import PolicyServer
from ggml_flashrt.policy.synth import preset_policy
from ggml_flashrt.policy.timing import Schedule
from ggml_flashrt.policy.trials import WARM_UPS, Trial

KEY_VARIABLE = "OPENPI_API_KEY"


@click.group()
def policy() -> None:
    """Run the Pi0.5 robot policy."""


@policy.command()
@click.argument("src", type=PATH)
@click.argument("out", type=PATH)
@click.option("--type", "kind", type=click.Choice(KINDS, case_sensitive=False), default="BF16", show_default=True)
@click.option("--tokenizer", type=PATH, help="PaliGemma's tokenizer.model or tokenizer.json, or their folder.")
@click.option("--stats", type=PATH, metavar="FILE", help="The norm_stats.json of an openpi checkpoint.")
@click.option("--state", type=click.Choice(STATE_FORMS), help="How the prompt held the state in training.")
@chunk_option
def convert(
    src: Path, out: Path, kind: str, tokenizer: Path | None, stats: Path | None, state: str | None, chunk: int | None
) -> None:
    """Turn the folder of a lerobot or openpi checkpoint into one GGUF."""
    click.echo(convert_checkpoint(src, out, kind, tokenizer, stats, state, chunk))


@policy.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="The policy's GGUF.")
@robot_options
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--api-key", envvar=KEY_VARIABLE, show_envvar=True, help="Clients must send this key.")
@click.option("--max-message", type=click.IntRange(1, 1024), default=64, metavar="MIB", show_default=True)
@form_options
@click.option("--stock", is_flag=True, help="Run on stock ggml.")
@build_options
def serve(
    request: BuildRequest,
    path: Path,
    robot: str | None,
    cameras: tuple[str, ...],
    chunk: int | None,
    host: str,
    port: int,
    api_key: str | None,
    max_message: int,
    threads: int | None,
    fold: bool,
    fp8: bool,
    fp8_calibration: Path | None,
    stock: bool,
) -> None:
    """Serve a policy over openpi's WebSocket protocol."""
    for option, value in (("--host", host), ("--api-key", api_key), (KEY_VARIABLE, os.environ.get(KEY_VARIABLE))):
        if value == "":  # as from an unset variable; it would let everybody in
            raise UserError(f"{option} is empty; give it a value, or leave it out.")
    trial = Trial(open_policy_file(path), WARM_UPS + 1, robot, cameras, chunk)
    observations = [observation for observation, _noise in trial.cases]
    if fp8_calibration:
        require_calibration(fp8_calibration, trial.file.model, "policy calibrate")
    if (scales := fp8_calibration or fp8) and (stock or request.cpu or not only_hoppers()):
        raise UserError("the FP8 windows need a Hopper GPU, such as an H100, and no --stock; leave --fp8 out.")
    builds = ensure_builds(request, WITH_STOCK if stock else TARGETS)
    build = builds.stock if stock else builds.flashrt
    with Policy(
        path, robot, cameras=cameras, chunk=chunk, threads=threads, build=build, fold=fold, fp8=scales
    ) as served:
        for observation in observations:
            served.warm_up(observation)
        if scales and (found := served.calibrator.calibration):
            place = fp8_calibration or served.calibrator.path
            notice(f"FP8 by {place}: {found.fp8_share:.0%} of the work outside vision.")
        pairs = zip(served.robot.cameras, served.file.processing.cameras, strict=False)
        views = ", ".join(key if key == slot else f"{key} as {slot}" for key, slot in pairs)
        notice(f"{path.name} in {served.file.kind} on {served.network.device}. Cameras: {views}")
        PolicyServer(served, api_key).run(host, port, max_message << 20)


policy.add_command(calibrate)


@policy.command()
@click.option("-m", "--model", "path", type=PATH, help="By default pi05 on a GPU, and pi05-tiny on a CPU.")
@form_options
@click.option("--candidate", multiple=True, type=SETTING, help="Set a variable for the candidate alone.")
@click.option("--also", type=PATH, multiple=True, metavar="MODEL", help="Also time this type of the same checkpoint.")
@click.option("--no-reference", is_flag=True, help="Leave out PyTorch, and compare FlashRT's actions with stock's.")
@click.option("--warm-ups", type=click.IntRange(min=0), default=Schedule.warm_ups, metavar="N", show_default=True)
@click.option("--runs", type=POSITIVE, default=Schedule.runs, metavar="N", show_default=True)
@trial_options
def compare(
    options: CheckOptions,
    trial_of: Any,
    least: float | None,
    path: Path | None,
    fold: bool,
    fp8: bool,
    fp8_calibration: Path | None,
    candidate: tuple[str, ...],
    also: tuple[Path, ...],
    no_reference: bool,
    warm_ups: int,
    runs: int,
) -> None:
    """Time a candidate before and after its fallback, then stock ggml and PyTorch, and compare their actions.

    The candidate is FlashRT and the fallback stock. With --fold, --fp8 or --candidate, the candidate is FlashRT with
    those and the fallback FlashRT without.
    """
    if not no_reference and not find_spec("torch"):
        raise UserError(
            "the reference needs PyTorch; install the `hf` extra, as with EXTRAS=hf, or give --no-reference."
        )
    variables = dict(setting.split("=", 1) for setting in candidate)
    trial, files = trial_of(open_policy_file(path)) if path else None, list(map(open_policy_file, also))
    rig = options.open_rig()
    require_known_switches(replace(rig, settings=variables))
    trial = trial or trial_of(open_policy_file(preset_policy("pi05" if rig.builds.devices else "pi05-tiny")))
    for file in files:
        _require_one_checkpoint(file, trial.file)
    if fp8_calibration:
        require_calibration(fp8_calibration, trial.file.model, "policy calibrate")
    with TemporaryDirectory() as folder:
        if fp8 and not fp8_calibration:
            notice(f"Calibrating on the {trial.count} observations after those.")
            fp8_calibration = replace(trial, skipped=trial.count).calibrate(rig, Path(folder))
        change, others = Change(fold, fp8_calibration, variables), [replace(trial, file=file) for file in files]
        found = compare_policy(rig, trial, Schedule(warm_ups, runs), not no_reference, change, others)
        in_fp8 = require_calibration(change.fp8, trial.file.model).fp8_share if change.fp8 else None

    click.echo(f"\n{format_legs(found.legs)}\n\n{found.verdict()}")
    if found.reference:
        click.echo(f"Stock ggml is {found.reference.p50 / found.stock.p50:.2f}x as fast as PyTorch.")
    else:
        click.echo("not run  the reference")
    if in_fp8 is not None:
        emulated = "" if rig.builds.on_hopper else " It is emulated here, so its times say nothing."
        click.echo(f"FP8 has {in_fp8:.1%} of the work outside vision.{emulated}")
    if not rig.builds.devices:
        click.echo(f"not run  the windows. {NO_GPU}")
    problems = list(found.problems(bool(rig.builds.devices), bool(change.fp8) and rig.builds.on_hopper))
    for problem in problems:
        click.echo(f"FAILED   {problem}")
    plain = [found.stock, found.fallback, *(() if change.fp8 else found.candidate)]
    gates = [(plain, LEAST_COSINE, ""), (found.candidate if change.fp8 else (), TARGET_COSINE, " in FP8")]
    reached = [
        _reaches(figures, default if least is None else least, kind)
        for legs, default, kind in gates
        if (figures := [cosine for leg in legs for cosine in leg.cosines])
    ]
    passed = all(reached) and not problems
    results = {"legs": found.legs, "fp8_share": in_fp8, "problems": problems}
    write_report(options.json, "policy-compare", rig, passed=passed, **_described(trial), **results)
    conclude(passed)


@policy.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="The policy to judge, on FlashRT.")
@click.option("--against", type=PATH, required=True, help="The same checkpoint in 16 or 32 bits, on stock.")
@trial_options
def judge(options: CheckOptions, trial_of: Any, least: float | None, path: Path, against: Path) -> None:
    """Give each action dimension's cosine against the 16-bit model."""
    judged, baseline = open_policy_file(path), open_policy_file(against)
    baseline.model.require_unquantized()
    _require_one_checkpoint(judged, baseline)
    ours, theirs = trial_of(judged), trial_of(baseline)
    rig = options.open_rig()
    found = cosines(ours.run(rig, rig.builds.flashrt).normalised, theirs.run(rig, rig.builds.stock).normalised)
    click.echo("\n" + tabulate(enumerate(found), ("dimension", "cosine"), floatfmt=".6f"))
    passed = _reaches(found, LEAST_COSINE if least is None else least)
    write_report(
        options.json, "policy-judge", rig, passed=passed, **_described(ours), against=against.name, cosines=found
    )
    conclude(passed)


def _require_one_checkpoint(one: PolicyFile, other: PolicyFile) -> None:
    if (one.sizes, one.processing) != (other.sizes, other.processing):
        raise UserError(f"{one.path} and {other.path} differ in sizes or settings; convert one checkpoint twice.")


def _reaches(found: Sequence[float], least: float, kind: str = "") -> bool:
    click.echo(f"The least cosine{kind} is {min(found):.6f}, and must be {least:g} or more.")
    return min(found) >= least


def _described(trial: Trial) -> dict[str, Any]:
    model = {"model": trial.file.path.name, "type": trial.file.kind, "chunk": len(trial.inputs[0].noise)}
    return model | {"views": len(trial.robot.cameras), "tokens": [len(inputs.tokens) for inputs in trial.inputs]}
