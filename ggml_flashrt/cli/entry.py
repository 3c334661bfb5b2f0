"""Running a command so that every expected failure is one line and the right exit status."""

import signal
import sys
from typing import NoReturn

import click

from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import DISK_FULL

GATE_FAILED = 1


def run(command: click.Command, name: str | None = None) -> NoReturn:
    # As an exception, termination still removes temporary files and ends workers.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        sys.exit(command.main(prog_name=name, standalone_mode=False, help_option_names=["-h", "--help"]))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.exceptions.NoArgsIsHelpError as error:
        notice(error.format_message())
        sys.exit(error.exit_code)
    except click.UsageError as error:
        _fail(UserError(f"{' '.join(error.format_message().split())} See --help."))
    except click.ClickException as error:
        _fail(error)
    except OSError as error:
        fix = "free some space" if error.errno in DISK_FULL else "mend that and try again"
        _fail(UserError(f"{error}; {fix}."))


def _fail(error: click.ClickException) -> NoReturn:
    error.show()
    sys.exit(error.exit_code)


def conclude(passed: bool) -> None:
    """Print a gate's verdict, and exit with status 1 if it failed."""
    click.echo("\nPASSED" if passed else "\nFAILED")
    if not passed:
        sys.exit(GATE_FAILED)
