"""Compiles our CUDA and C++ for three kinds of GPU, and looks for faults that need no GPU to show.

Each COMPILER must accept our C++ too.
"""

import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import click

from ggml_flashrt.cli.entry import conclude, run
from ggml_flashrt.host.build import BuildRequest, compile_overlay

REQUEST = BuildRequest(archs=("90a", "120"), cmake=("CMAKE_CXX_FLAGS_RELEASE=-O0", "CMAKE_C_FLAGS_RELEASE=-O0"))
OUR_OBJECT = re.compile(r"CMakeFiles/[\w-]*flashrt[\w-]*\.dir/")
# On sm_120 some instructions become calls into the driver, which are slow and reserve gigabytes.
SYSCALL = "__cuda_syscall"
CLUSTER_COPY = """
__global__ void planted(unsigned to, const void * from, unsigned barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
                 :: "r"(to), "l"(from), "r"(barrier));
}
"""
# An array that is indexed at run time leaves the registers. For the sums of one token, that costs a fifth of the speed.
LOCAL_ARRAY = "__local_depot"
INDEXED_ARRAY = """
__global__ void planted(float * x, const int * at, int count) {
    float sums[8] = {};
    for (int i = 0; i < count; ++i) sums[at[i]] += x[i];
    x[0] = sums[at[0]];
}
"""
# The products of up to eight tokens, which drafts run. A few spilled registers cost them a tenth of their speed.
DRAFT_PRODUCTS = """
#include "kernels/matmul/narrow.cuh"
namespace flashrt::batched {
void launch_any(const Queue & queue, const Grid & grid, const NarrowArgs & args) {
    formats::All::with(args.format(), [&](auto format) {
        if constexpr (decltype(format)::kDecodes) narrow::launch_rows<decltype(format), 1>(queue, grid, args);
    });
}
}
"""
CROWDED = """
__global__ void __launch_bounds__(1024, 1) planted(volatile float * x) {
    float held[96];
    _Pragma("unroll") for (int i = 0; i < 96; ++i) held[i] = x[i];
    _Pragma("unroll") for (int i = 0; i < 96; ++i) x[i] = held[95 - i];
}
"""


@dataclass(frozen=True)
class Unit:
    source: Path
    compiler: str
    flags: list[str]
    output: Path


def own_units(work: Path) -> list[Unit]:
    units = []
    for entry in json.loads((work / "compile_commands.json").read_bytes()):
        compiler, *flags = shlex.split(entry["command"])
        at = flags.index("-o")
        _option, output = flags.pop(at), flags.pop(at)
        if OUR_OBJECT.search(output):
            flags = [flag for flag in flags if flag not in ("-c", entry["file"])]
            units.append(Unit(Path(entry["file"]), compiler, flags, work / output))
    return units


def only_planted(symbol: str, planted: Path, outputs: Mapping[Path, Path]) -> bool:
    """Whether no source's output has `symbol`. A planted one, compiled as they are, shows that the search finds it."""
    found = symbol.encode() in planted.read_bytes()
    holders = [str(source) for source, output in outputs.items() if symbol.encode() in output.read_bytes()]
    click.echo(f"A planted {symbol} is {'found' if found else 'NOT found'}.")
    click.echo(f"{len(holders)} of {len(outputs)} CUDA files have one. {' '.join(holders)}")
    return found and not holders


def has_no_syscall(kernels: Sequence[Unit]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "planted.cu"), Path(scratch, "planted.o")
        source.write_text(CLUSTER_COPY)
        subprocess.run([kernels[0].compiler, *kernels[0].flags, "-c", source, "-o", output], check=True)
        return only_planted(SYSCALL, output, {unit.source: unit.output for unit in kernels})


def cubin_command(unit: Unit, arch: int, *options: str) -> list[str]:
    flags = [flag for flag in unit.flags if not flag.startswith("--generate-code")]
    return [unit.compiler, *flags, f"-arch=sm_{arch}", "-cubin", *options]


def drafts_do_not_spill(like: Unit) -> bool:
    """On sm_120, whose spills a Hopper that stands in for it does not have."""

    def spills(text: str) -> list[str]:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernels.cu").write_text(text)
            command = cubin_command(like, 120, "-Xptxas=--warn-on-spills", "kernels.cu")
            log = subprocess.run(command, cwd=scratch, check=True, capture_output=True, text=True).stderr
        return [line for line in log.splitlines() if "spilled" in line]

    planted, found = spills(CROWDED), spills(DRAFT_PRODUCTS)
    click.echo(f"A planted spill is {'found' if planted else 'NOT found'}.")
    click.echo("\n".join([f"{len(found)} products of up to eight tokens spill on sm_120.", *found]))
    return bool(planted) and not found


def compile_for_ampere(work: Path, kernels: Sequence[Unit]) -> bool:
    """Also searches the PTX for local arrays.

    The files that CMake generates differ only in their weight format, so one stands for all.
    """
    generated = [unit for unit in kernels if unit.source.is_relative_to(work)]
    with tempfile.TemporaryDirectory() as scratch:
        planted = replace(kernels[0], source=Path(scratch, "planted.cu"))
        planted.source.write_text(INDEXED_ARRAY)
        folders = {tempfile.mkdtemp(dir=scratch): unit for unit in (planted, *kernels) if unit not in generated[1:]}
        commands = [
            cubin_command(unit, 80, "-w", "--keep", "--keep-dir", folder, str(unit.source), "-o", f"{folder}/k.cubin")
            for folder, unit in folders.items()
        ]
        if not all_succeed("CUDA files compile for sm_80", commands):
            return False
        ptx = {unit.source: Path(folder, f"{unit.source.stem}.ptx") for folder, unit in folders.items()}
        return only_planted(LOCAL_ARRAY, ptx.pop(planted.source), ptx)


def accepts(compiler: str, units: Sequence[Unit]) -> bool:
    commands = [[compiler, *unit.flags, "-fsyntax-only", str(unit.source)] for unit in units]
    return all_succeed(f"C++ files pass {compiler}", commands)


def all_succeed(what: str, commands: Sequence[Sequence[str]]) -> bool:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(subprocess.call, commands)).count(0)
    click.echo(f"{passed} of {len(commands)} {what}.")
    return passed == len(commands) > 0


@click.command(help=__doc__)
@click.argument("compilers", nargs=-1, metavar="[COMPILER]...")
def main(compilers: tuple[str, ...]) -> None:
    work = compile_overlay(REQUEST).parents[1]
    units = own_units(work)
    kernels = [unit for unit in units if unit.source.suffix == ".cu"]
    others = [unit for unit in units if unit not in kernels]
    verdicts = [has_no_syscall(kernels), drafts_do_not_spill(kernels[0]), compile_for_ampere(work, kernels)]
    conclude(all([*verdicts, *(accepts(compiler, others) for compiler in compilers)]))


if __name__ == "__main__":
    run(main)
