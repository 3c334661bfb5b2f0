"""The options that choose a build."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ggml_flashrt.host.request import BuildRequest

Callback = Callable[..., None]


def _each_like(pattern: str, example: str) -> Callable[..., tuple[str, ...]]:
    def check(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
        for value in values:
            if not re.fullmatch(pattern, value):
                raise click.BadParameter(f"{value!r} should look like {example}.")
        return values

    return check


def build_options(command: Callback) -> Callback:
    """The command gets them as `request`. None has a short form, which `serve` would take out of the host's flags."""

    @click.option("--cpu", is_flag=True, help="Use a CPU build, even where there is a GPU.")
    @click.option(
        "--arch",
        multiple=True,
        metavar="N",
        callback=_each_like(r"[1-9]\d{1,2}[af]?", "90, for sm_90"),
        help="Build for sm_N on any machine, instead of for this one. May be repeated.",
    )
    @click.option(
        "--source",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="Build a copy of this llama.cpp, not the pinned one.",
    )
    @click.option(
        "--cmake",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_each_like(r"\w+=.*", "GGML_CUDA_FA_QUANTS=all"),
        help="Give both builds this CMake option. May be repeated.",
    )
    @functools.wraps(command)
    def wrapper(cpu: bool, arch: tuple[str, ...], source: Path | None, cmake: tuple[str, ...], **others: Any) -> None:
        command(request=BuildRequest(cpu, arch, source, cmake), **others)

    return wrapper
