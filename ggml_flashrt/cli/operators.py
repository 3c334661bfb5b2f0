"""The command of harness/backend_ops.py."""

import click

from ggml_flashrt.checks.backend_ops import WINDOW_OF, check_operators, format_operators
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import CheckOptions, check_options


@click.command()
@click.option(
    "-o",
    "--op",
    "operators",
    multiple=True,
    default=list(WINDOW_OF),
    show_default=True,
    help="An operator as test-backend-ops names it, such as MUL_MAT_FUSION. May be repeated.",
)
@click.option("--quick", is_flag=True, help="Run only the NVFP4 cases.")
@check_options
def backend_ops(options: CheckOptions, operators: tuple[str, ...], quick: bool) -> None:
    """Run the host's operator tests on the patched build, and check that windows take NVFP4 cases."""
    rig = options.open_rig()
    results = check_operators(rig, operators, nvfp4_only=quick)
    click.echo(format_operators(results))
    passed = not any(result.problems for result in results)
    write_report(options.json, "backend-ops", rig, passed=passed, nvfp4_only=quick, operators=results)
    conclude(passed)
