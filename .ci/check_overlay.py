"""Compiles our CUDA and C++ for three kinds of GPU, and looks for faults that need no GPU to show.

Usage: check_overlay.py [COMPILER ...]. Each further compiler must accept our C++ too.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from ggml_flashrt import layout
from ggml_flashrt.cli.entry import conclude, run
from ggml_flashrt.host.build import BuildRequest, compile_overlay

REQUEST = BuildRequest(archs=("80", "90a", "120"), cmake=("CMAKE_CXX_FLAGS_RELEASE=-O0", "CMAKE_C_FLAGS_RELEASE=-O0"))
# On sm_120 some instructions become calls into the driver, which are slow and reserve gigabytes.
SYSCALL = b"__cuda_syscall"
CLUSTER_COPY = """
__global__ void copy(unsigned to, const void * from, unsigned barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
                 :: "r"(to), "l"(from), "r"(barrier));
}
"""


def own_commands(work: Path) -> dict[Path, list[str]]:
    """For each of our sources: the compiler, its flags, and then `-o OBJECT`."""
    commands = {}
    for entry in json.loads((work / "compile_commands.json").read_bytes()):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        if any(map(source.is_relative_to, layout.native_sources())):
            at = words.index("-o")
            flags = [word for word in words[:at] + words[at + 2 :] if word not in ("-c", str(source))]
            commands[source] = flags + words[at : at + 2]
    return commands


def has_no_syscall(work: Path, kernels: dict[Path, list[str]]) -> bool:
    """A planted call, compiled as the kernels are, shows that the search would find one."""
    with tempfile.TemporaryDirectory() as scratch:
        planted = Path(scratch, "planted.cu")
        planted.write_text(f"#if __CUDA_ARCH__ >= 900{CLUSTER_COPY}#endif\n")
        *nvcc, _output = next(iter(kernels.values()))
        subprocess.run([*nvcc, planted.with_suffix(".o"), "-c", planted], cwd=work, check=True)
        if SYSCALL not in planted.with_suffix(".o").read_bytes():
            click.echo(f"The search does not find a planted {SYSCALL.decode()}.")
            return False
    callers = [source.name for source, command in kernels.items() if SYSCALL in (work / command[-1]).read_bytes()]
    click.echo(f"{SYSCALL.decode()} is in {len(callers)} of {len(kernels)} CUDA files. {' '.join(callers)}")
    return not callers


def accepts(compiler: str, work: Path, sources: dict[Path, list[str]]) -> bool:
    def parses(source: Path) -> bool:
        command = [compiler, *sources[source][1:-2], "-fsyntax-only", str(source)]
        return subprocess.run(command, cwd=work, stdout=sys.stderr).returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        accepted = sum(pool.map(parses, sources))
    click.echo(f"{compiler} accepts {accepted} of {len(sources)} C++ files.")
    return accepted == len(sources) > 0


@click.command(help=__doc__)
@click.argument("compilers", nargs=-1)
def main(compilers: tuple[str, ...]) -> None:
    work = compile_overlay(REQUEST).parents[1]
    commands = own_commands(work)
    kernels = {source: command for source, command in commands.items() if source.suffix == ".cu"}
    others = {source: command for source, command in commands.items() if source not in kernels}
    conclude(all([has_no_syscall(work, kernels), *(accepts(compiler, work, others) for compiler in compilers)]))


if __name__ == "__main__":
    run(main)
