"""Running a command so that every expected failure is one line and the right exit status."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import click

from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import DISK_FULL

GATE_FAILED = 1
ENDINGS = (signal.SIGTERM, signal.SIGHUP)


def run(command: click.Command, name: str | None = None) -> NoReturn:
    _handle_endings(_end)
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


def _handle_endings(handler: Callable[[int, object], None]) -> None:
    for number in ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands
            signal.signal(number, handler)


def _end(number: int, _frame: object) -> NoReturn:
    """As an exception, a signal still removes temporary files and ends children."""
    _handle_endings(lambda _number, _frame: None)  # a closing terminal and its shell send one each
    sys.exit(128 + number)


def _fail(error: click.ClickException) -> NoReturn:
    error.show()
    sys.exit(error.exit_code)


def conclude(passed: bool) -> None:
    """Print a gate's verdict, and exit with status 1 if it failed."""
    click.echo("\nPASSED" if passed else "\nFAILED")
    if not passed:
        sys.exit(GATE_FAILED)
