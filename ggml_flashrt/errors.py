"""The error that users see."""

import click


class UserError(click.ClickException):
    """Bad input or environment. The message is one line that names the cause and the fix."""

    exit_code = 2
