"""The `policy` commands."""

import functools
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import click
from tabulate import tabulate

from ggml_flashrt.checks.report import write_report
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import PATH, POSITIVE, Callback, CheckOptions, build_options, check_options
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.policy.checkpoint.convert import convert_checkpoint
from ggml_flashrt.policy.compare import compare_policy, format_legs
from ggml_flashrt.policy.file import KINDS, PolicyFile, open_policy_file
from ggml_flashrt.policy.judge import LEAST_COSINE, cosines
from ggml_flashrt.policy.library import TARGETS, WITH_STOCK
from ggml_flashrt.policy.processing import STATE_FORMS
from ggml_flashrt.policy.robots import ROBOTS
from ggml_flashrt.policy.runtime import Policy
from ggml_flashrt.policy.server import PolicyServer
from ggml_flashrt.policy.synth import preset_policy
from ggml_flashrt.policy.timing import Schedule
from ggml_flashrt.policy.trials import WARM_UPS, Trial

KEY_VARIABLE = "OPENPI_API_KEY"
chunk_option = click.option("--chunk", type=click.IntRange(1, 1024), metavar="N", help="Actions in a chunk.")


def robot_options(command: Callback) -> Callback:
    robot = click.option("--robot", type=click.Choice(list(ROBOTS)), help="By default, the checkpoint's own keys.")
    cameras = click.option("--camera", "cameras", multiple=True, metavar="KEY", help="Each image's key, in order.")
    threads = click.option("-t", "--threads", type=click.IntRange(1, 512), metavar="N", help="Threads on the CPU.")
    return robot(cameras(chunk_option(threads(command))))


def trial_options(command: Callback) -> Callback:
    """The command gets `trial_of`, which makes the trial of a file, and `least`."""

    @robot_options
    @click.option("--observations", type=PATH, metavar="FILE", help="Recorded messages, in place of synthetic ones.")
    @click.option("--count", type=click.IntRange(1, 1024), default=8, metavar="N", help="Observations to use: 8.")
    @click.option("--min-cosine", "least", type=click.FloatRange(0, 1), default=LEAST_COSINE, show_default=True)
    @check_options
    @functools.wraps(command)
    def wrapper(
        robot: str | None,
        cameras: tuple[str, ...],
        chunk: int | None,
        observations: Path | None,
        count: int,
        threads: int | None,
        **others: Any,
    ) -> None:
        def trial_of(file: PolicyFile) -> Trial:
            trial = Trial(file, count, robot, cameras, chunk, observations, threads)
            lengths = [len(inputs.tokens) for inputs in trial.inputs]  # bad input is refused before any build
            click.echo(
                f"{file.path.name}: {file.kind}, {len(lengths)} observations of {len(trial.robot.cameras)} views and "
                f"{min(lengths)} to {max(lengths)} tokens, chunks of {len(trial.inputs[0].noise)}"
            )
            return trial

        command(trial_of=trial_of, **others)

    return wrapper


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
    stock: bool,
) -> None:
    """Serve a policy over openpi's WebSocket protocol."""
    for option, value in (("--host", host), ("--api-key", api_key), (KEY_VARIABLE, os.environ.get(KEY_VARIABLE))):
        if value == "":  # as from an unset variable; it would let everybody in
            raise UserError(f"{option} is empty; give it a value, or leave it out.")
    trial = Trial(open_policy_file(path), WARM_UPS + 1, robot, cameras, chunk)
    observations = [observation for observation, _noise in trial.cases]
    builds = ensure_builds(request, WITH_STOCK if stock else TARGETS)
    build = builds.stock if stock else builds.flashrt
    with Policy(path, robot, cameras=cameras, chunk=chunk, threads=threads, build=build) as served:
        for observation in observations:
            served.infer(observation)
        pairs = zip(served.robot.cameras, served.file.processing.cameras, strict=False)
        views = ", ".join(key if key == slot else f"{key} as {slot}" for key, slot in pairs)
        notice(f"{path.name} in {served.file.kind} on {served.network.device}. Cameras: {views}")
        PolicyServer(served, api_key).run(host, port, max_message << 20)


@policy.command()
@click.option("-m", "--model", "path", type=PATH, help="By default pi05 on a GPU, and pi05-tiny on a CPU.")
@click.option("--no-reference", is_flag=True, help="Leave out PyTorch, and compare FlashRT's actions with stock's.")
@click.option("--warm-ups", type=click.IntRange(min=0), default=Schedule.warm_ups, metavar="N", show_default=True)
@click.option("--runs", type=POSITIVE, default=Schedule.runs, metavar="N", show_default=True)
@trial_options
def compare(
    options: CheckOptions, trial_of: Any, least: float, path: Path | None, no_reference: bool, warm_ups: int, runs: int
) -> None:
    """Time stock ggml, FlashRT and the PyTorch reference, and compare their actions."""
    if not no_reference and not find_spec("torch"):
        raise UserError(
            "the reference needs PyTorch; install the `hf` extra, as with EXTRAS=hf, or give --no-reference."
        )
    trial = trial_of(open_policy_file(path)) if path else None
    rig = options.open_rig()
    trial = trial or trial_of(open_policy_file(preset_policy("pi05" if rig.builds.devices else "pi05-tiny")))
    legs = compare_policy(rig, trial, Schedule(warm_ups, runs), not no_reference)
    click.echo(f"\n{format_legs(legs)}")
    if no_reference:
        click.echo("\nnot run  the reference")
    else:
        click.echo(
            f"\nStock ggml is {median(legs[0].milliseconds) / median(legs[1].milliseconds):.2f}x as fast as PyTorch."
        )
    passed = _reaches([cosine for leg in legs for cosine in leg.cosines], least)
    write_report(options.json, "policy-compare", rig, passed=passed, **_described(trial), legs=legs)
    conclude(passed)


@policy.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="The policy to judge, on FlashRT.")
@click.option("--against", type=PATH, required=True, help="The same checkpoint in 16 or 32 bits, on stock.")
@trial_options
def judge(options: CheckOptions, trial_of: Any, least: float, path: Path, against: Path) -> None:
    """Give each action dimension's cosine against the 16-bit model."""
    judged, baseline = open_policy_file(path), open_policy_file(against)
    baseline.model.require_unquantized()
    if (judged.sizes, judged.processing) != (baseline.sizes, baseline.processing):
        raise UserError(f"{path} and {against} differ in sizes or settings; convert one checkpoint twice.")
    ours, theirs = trial_of(judged), trial_of(baseline)
    rig = options.open_rig()
    found = cosines(ours.run(rig, rig.builds.flashrt).normalised, theirs.run(rig, rig.builds.stock).normalised)
    click.echo("\n" + tabulate(enumerate(found), ("dimension", "cosine"), floatfmt=".6f"))
    passed = _reaches(found, least)
    write_report(
        options.json, "policy-judge", rig, passed=passed, **_described(ours), against=against.name, cosines=found
    )
    conclude(passed)


def _reaches(found: Sequence[float], least: float) -> bool:
    click.echo(f"The least cosine is {min(found):.6f}, and must be {least:g} or more.")
    return min(found) >= least


def _described(trial: Trial) -> dict[str, Any]:
    model = {"model": trial.file.path.name, "type": trial.file.kind, "chunk": len(trial.inputs[0].noise)}
    return model | {"views": len(trial.robot.cameras), "tokens": [len(inputs.tokens) for inputs in trial.inputs]}
