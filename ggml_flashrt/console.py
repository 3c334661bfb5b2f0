"""Notices and progress. They go to stderr, so that stdout holds only results."""

import click


def notice(message: str) -> None:
    click.echo(message, err=True)
