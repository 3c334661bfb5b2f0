"""Options that the `policy` commands share."""

import functools
from pathlib import Path
from typing import Any

import click

from ggml_flashrt.calibration.fidelity import TARGET_COSINE
from ggml_flashrt.cli.options import PATH, Callback, check_options
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.judge import LEAST_COSINE
from ggml_flashrt.policy.robots import ROBOTS
from ggml_flashrt.policy.trials import Trial

chunk_option = click.option("--chunk", type=click.IntRange(1, 1024), metavar="N", help="Actions in a chunk.")
tokens_option = click.option("--tokens", type=click.IntRange(1, 1024), metavar="N", help="Cut prompts at N tokens.")


def form_options(command: Callback) -> Callback:
    fold = click.option("--fold", is_flag=True, help="Turn adaRMS's shifts into biases of the products.")
    fp8 = click.option("--fp8", is_flag=True, help="Run the prefix's and the expert's products in FP8. Implies --fold.")
    scales = click.option("--fp8-calibration", type=PATH, metavar="FILE", help="As --fp8, with this calibration.")
    return fold(fp8(scales(command)))


def robot_options(command: Callback) -> Callback:
    robot = click.option("--robot", type=click.Choice(list(ROBOTS)), help="By default, the checkpoint's own keys.")
    cameras = click.option("--camera", "cameras", multiple=True, metavar="KEY", help="Each image's key, in order.")
    threads = click.option("-t", "--threads", type=click.IntRange(1, 512), metavar="N", help="Threads on the CPU.")
    return robot(cameras(chunk_option(threads(command))))


def trial_options(command: Callback) -> Callback:
    """The command gets `trial_of`, which makes the trial of a file, and `least`, which may be None."""

    @robot_options
    @click.option("--observations", type=PATH, metavar="FILE", help="Recorded messages, in place of synthetic ones.")
    @click.option("--count", type=click.IntRange(1, 1024), default=8, metavar="N", help="Observations to use: 8.")
    @tokens_option
    @click.option(
        "--min-cosine",
        "least",
        type=click.FloatRange(0, 1),
        help=f"By default {LEAST_COSINE}, or {TARGET_COSINE} in FP8.",
    )
    @check_options
    @functools.wraps(command)
    def wrapper(
        robot: str | None,
        cameras: tuple[str, ...],
        chunk: int | None,
        observations: Path | None,
        count: int,
        threads: int | None,
        tokens: int | None,
        **others: Any,
    ) -> None:
        def trial_of(file: PolicyFile) -> Trial:
            trial = Trial(file, count, robot, cameras, chunk, observations, threads, tokens)
            lengths = [len(inputs.tokens) for inputs in trial.inputs]  # bad input is refused before any build
            click.echo(
                f"{file.path.name}: {file.kind}, {len(lengths)} observations of {len(trial.robot.cameras)} views and "
                f"{min(lengths)} to {max(lengths)} tokens, chunks of {len(trial.inputs[0].noise)}"
            )
            return trial

        command(trial_of=trial_of, **others)

    return wrapper
