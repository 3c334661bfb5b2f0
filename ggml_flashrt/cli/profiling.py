"""The commands of harness/kernel_bench.py and harness/census.py."""

from pathlib import Path

import click

from ggml_flashrt.bench.census import Work, format_census, take_census
from ggml_flashrt.bench.kernels.shapes import SHAPES
from ggml_flashrt.bench.kernels.table import format_kernels, run_kernels
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import PATH, CheckOptions, check_options
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.cupti_library import cupti_library
from ggml_flashrt.host.matching import has_product_windows
from ggml_flashrt.models.inspect import check_model


@click.command(epilog="Shapes: " + ", ".join(shape.name for shape in SHAPES))
@click.option("-k", "words", multiple=True, metavar="TEXT", help="Only shapes whose name has TEXT. May be repeated.")
@check_options
def kernel_bench(options: CheckOptions, words: tuple[str, ...]) -> None:
    """Time single NVFP4 products beside stock's kernels and cuBLAS BF16, and measure their errors."""
    for word in words:
        if not any(word in shape.name for shape in SHAPES):
            raise UserError(f"no shape's name has {word!r}; --help lists them.")
    chosen = [shape for shape in SHAPES if not words or any(word in shape.name for word in words)]
    rig = options.open_rig()
    shapes = [shape for shape in chosen if has_product_windows(shape.tokens, rig.stands_in)]
    if not shapes:
        raise UserError("the windows for these shapes need Hopper; choose some of 128 tokens or fewer.")
    if len(shapes) < len(chosen):
        notice(f"{len(chosen) - len(shapes)} prefill shapes are left out, as their windows need Hopper.")
    rig.builds.require_gpu("the kernel benchmark")
    rows = run_kernels(rig, shapes)
    click.echo(format_kernels(rows))
    passed = not any(row.problems for row in rows)
    write_report(options.json, "kernel-bench", rig, passed=passed, rows=rows)
    conclude(passed)


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", "path", type=PATH, required=True, help="A GGUF.")
@click.option(
    "--sequences",
    type=click.IntRange(1, 256),
    multiple=True,
    metavar="N",
    help="Decode N sequences. May be repeated.  [default: 1 and 32, without --ub]",
)
@click.option(
    "--ub",
    "ubatches",
    type=click.IntRange(2, 16384),
    multiple=True,
    metavar="N",
    help="Prefill N tokens a step. May be repeated.  [default: 512, without --sequences]",
)
@click.option("--depth", type=click.IntRange(0, 2**20), default=1000, metavar="N", help="Tokens cached a sequence.")
@click.option("--cupti", metavar="FILE", help="NVIDIA's tracing library, in place of the toolkit's.")
@check_options
def census(
    options: CheckOptions,
    path: Path,
    sequences: tuple[int, ...],
    ubatches: tuple[int, ...],
    depth: int,
    cupti: str | None,
) -> None:
    """List the kernels of a step in stock and in FlashRT, and check that those that windows replace are gone."""
    model = check_model(path)
    if not sequences and not ubatches:
        sequences, ubatches = (1, 32), (512,)
    works = [Work(f"decode of {count}", count, 1, depth) for count in sequences]
    works += [Work(f"prefill of {tokens}", 1, tokens, depth) for tokens in ubatches]
    rig = options.open_rig()
    rig.builds.require_gpu("the census")
    results = take_census(rig, model.files[0], works, cupti or cupti_library(rig.builds))
    click.echo("\n\n".join(map(format_census, results)))
    passed = not any(result.problems for result in results)
    write_report(options.json, "census", rig, passed=passed, model=path.name, works=results)
    conclude(passed)
