"""The commands of harness/quality.py."""

from pathlib import Path

import click

from ggml_flashrt.checks.quality.arrays import judge_arrays
from ggml_flashrt.checks.quality.logits import format_result, judge_logits
from ggml_flashrt.checks.quality.tasks.answers import Asking, collect_answers
from ggml_flashrt.checks.quality.tasks.execution import Limits
from ggml_flashrt.checks.quality.tasks.file import read_tasks
from ggml_flashrt.checks.quality.tasks.scores import FEWEST_LOST, format_scores, require_tests_can_fail, score
from ggml_flashrt.checks.quality.verdict import FEWEST_SAMPLES, format_judgement
from ggml_flashrt.checks.quality.worker import Job
from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import (
    NO_GPU,
    PATH,
    CheckOptions,
    check_options,
    json_option,
    list_option,
    server_flags_argument,
)
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.stats import format_counts
from ggml_flashrt.text import mixed_text, read_text_file


@click.group(context_settings={"show_default": True})
def quality() -> None:
    """Judge whether a change of numerics moves the output further from a 16-bit reference, or costs passes."""


@quality.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="The GGUF that stock and FlashRT run.")
@click.option("--reference", type=PATH, required=True, help="The same model in BF16, F16 or F32.")
@click.option("-f", "--file", type=PATH, help="UTF-8 text to read instead of the built-in text.")
@list_option("--contexts", default="2048,32768", least=FEWEST_SAMPLES, help="Tokens of text to read.")
@click.option("--positions", type=click.IntRange(min=FEWEST_SAMPLES), default=1024, help="The last ones are judged.")
@click.option("-ub", "ubatch", type=click.IntRange(2, 8192), default=512, help="Tokens a batch on the prefill path.")
@check_options
def logits(
    options: CheckOptions,
    path: Path,
    reference: Path,
    file: Path | None,
    contexts: list[int],
    positions: int,
    ubatch: int,
) -> None:
    """Judge FlashRT's logits, with the switches of --set. The baseline is stock."""
    if positions > contexts[0]:
        raise UserError(f"a context of {contexts[0]} does not have {positions} positions; give fewer --positions.")
    check_sound_model(path)
    check_sound_model(reference).require_unquantized()
    text = read_text_file(file) if file else mixed_text()
    rig = options.open_rig()
    if not rig.builds.devices:
        click.echo(NO_GPU)

    results = []
    models = {"model": path.name, "reference": reference.name}
    for context in contexts:
        for result in judge_logits(rig, Job(path, text, context, positions, ubatch), reference):
            click.echo(f"\n{format_result(result)}")
            results.append(result)
        write_progress(options.json, "quality", rig, **models, paths=results)
    passed = all(result.judgement.passed for result in results)
    write_report(options.json, "quality", rig, passed=passed, **models, paths=results)
    conclude(passed)


@quality.command()
@click.argument("reference", type=PATH)
@click.argument("baseline", type=PATH)
@click.argument("candidate", type=PATH)
@click.option("--yardstick", type=PATH, metavar="FILE", help="The baseline again, by another path that you accept.")
@json_option
def arrays(reference: Path, baseline: Path, candidate: Path, yardstick: Path | None, json: Path | None) -> None:
    """Judge saved .npy arrays of shape (samples, ..., dimensions)."""
    judgement = judge_arrays(reference, baseline, candidate, yardstick)
    click.echo(format_judgement(judgement, "mean squared error"))
    write_report(json, "quality-arrays", None, passed=judgement.passed, judgement=judgement)
    conclude(judgement.passed)


@quality.command()
@click.argument("file", type=PATH)
@click.option("-m", "--model", "path", type=PATH, required=True, help="The GGUF that stock and FlashRT run.")
@click.option("--run-code", is_flag=True, help="Allow the file's and the model's code to run. This is no sandbox.")
@click.option("--chat", is_flag=True, help="Ask in the chat template, and run the reply's first code block.")
@click.option("-n", "generated", type=click.IntRange(1, 2**17), default=512, help="Most tokens of an answer.")
@click.option("--clients", type=click.IntRange(1, 256), default=1, help="Requests at once.")
@click.option("--seconds", type=click.IntRange(1, 3600), default=10, help="Time limit of one program.")
@click.option("--memory", type=click.IntRange(64, 2**20), default=1024, metavar="MIB", help="Its memory limit.")
@server_flags_argument
@check_options
def tasks(
    options: CheckOptions,
    file: Path,
    path: Path,
    run_code: bool,
    chat: bool,
    generated: int,
    clients: int,
    seconds: int,
    memory: int,
    flags: tuple[str, ...],
) -> None:
    """Judge FlashRT's pass rate on a JSON Lines file of Python tasks. The baseline is stock."""
    chosen = read_tasks(file, FEWEST_LOST)
    check_sound_model(path)
    if not run_code:
        raise UserError(
            "scoring runs the model's code with your rights, and is no sandbox; add --run-code to allow that."
        )
    limits, asking = Limits(seconds, memory), Asking(path, flags, chat, generated, clients)
    require_tests_can_fail(chosen, asking, limits)
    rig = options.open_rig()
    if not rig.builds.devices:
        click.echo(NO_GPU)

    baseline = collect_answers(rig, rig.builds.stock, asking, chosen)
    try:
        candidate = collect_answers(rig, rig.builds.flashrt, asking, chosen)
    except UserError as error:  # stock took the same flags and tasks, so this is a failed gate, with status 1
        raise click.ClickException(f"FlashRT's server failed, unlike stock's: {error.message}") from error
    scores = score(chosen, asking, baseline.texts, candidate.texts, limits)
    click.echo(f"\n{format_scores(scores)}\nFired: {format_counts(candidate.fired)}")
    write_report(
        options.json,
        "quality-tasks",
        rig,
        passed=scores.passed,
        model=str(path),
        file=str(file),
        flags=asking.server_flags,
        chat=chat,
        generated=generated,
        clients=clients,
        limits=limits,
        fired=candidate.fired,
        scores=scores,
    )
    if not scores.judged:
        raise UserError(
            f"the baseline passed {scores.baseline_passes} tasks, and no loss is significant below {FEWEST_LOST}; "
            "give more or easier tasks, or a larger -n."
        )
    conclude(scores.passed)
