"""Builds the overlay for the emulator in `../emulator`. Preloaded, it runs the kernels inside ggml's CPU backend."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ggml_flashrt.cache import cache_dir, digest, locked
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.layout import CSRC

EMULATOR = Path(__file__).parents[1] / "emulator"
HEADERS = {"cuda": "runtime", "cuda_runtime": "runtime"} | dict.fromkeys(
    ("cuda_fp16", "cuda_bf16", "cuda_fp8"), "narrow_floats"
)
DEFINES = ("-DFLASHRT_SM90A=1", "-DFLASHRT_IS_TWIN=1", "-U_FORTIFY_SOURCE")  # which forbids a jump to another stack
AS_KERNELS = ("-include", "emulator/language.h", "-D__CUDA_ARCH__=900", "-D__CUDA_ARCH_FEAT_SM90_ALL")
FLAGS = ("-std=c++17", "-w", "-fPIC", "-march=native", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off")
TRAPS = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
STRING = r'"(?:\\.|[^"\\])*"'
DYNAMIC_SHARED = re.compile(r"extern static __attribute__\(\(aligned\(\d+\)\)\) (\S+) (\w+)\[\];")
ASM = re.compile(r"\basm(?: volatile)?\(")
TOKEN = re.compile(rf"{STRING}|.", re.DOTALL)


def _sections(text, start):
    """The parts of an `asm` statement between its colons, each cut at its commas, and where the statement ends."""
    sections, depth = [[""]], 0
    for token in TOKEN.finditer(text, start):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth < 0:
            break
        if depth == 0 and token[0] == ":":
            sections.append([""])
        elif depth == 0 and token[0] == ",":
            sections[-1].append("")
        else:
            sections[-1][-1] += token[0]
    return [[part for part in section if part.strip()] for section in (*sections, [], [])], token.end()


def _call(instruction, outputs, inputs):
    if instruction.strip() == '""':
        return ""
    outs = "".join(f"&{operand[operand.index('(') :]}, " for operand in outputs)
    ins = "".join(f"emulator::operand{operand[operand.index('(') :]}, " for operand in inputs)
    return (
        f"{{ static const auto run_ = emulator::instruction({instruction}); void * const outs_[] = {{{outs}0}}; "
        f"const uint64_t ins_[] = {{{ins}0}}; run_({{outs_, {len(outputs)}, ins_}}); }}"
    )


def as_plain_cpp(text):
    """Preprocessed CUDA, with its inline PTX and dynamic shared memory as calls of the emulator."""
    parts, done = [], 0
    for statement in ASM.finditer(text):
        (instruction, outputs, inputs, *_), end = _sections(text, statement.end())
        parts += [text[done : statement.start()], _call(*instruction, outputs, inputs)]
        done = end
    return DYNAMIC_SHARED.sub(r"\1 * const \2 = (\1 *)emulator::shared_memory();", "".join([*parts, text[done:]]))


def _gcc(*arguments, text=None):
    return subprocess.run(["g++", *FLAGS, *arguments], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def _sources():
    """The text of each unit, and whether it is CUDA."""
    files = {*CSRC.glob("*/**/*.c*"), *EMULATOR.glob("*.cpp")} - set(CSRC.glob("probe/*"))
    formats = {path.stem for path in CSRC.glob("kernels/formats/*.h")} - {"interface", "list"}
    template = (CSRC / "kernels/matmul/format.cu.in").read_text()
    return [(template.replace("@format@", name), True) for name in sorted(formats)] + [
        (f'#include "{path}"', path.suffix == ".cu")
        for path in sorted(files)
        if path.suffix in (".cu", ".cpp") and path.name != "stock_splitting.cpp"  # host.cpp has its own
    ]


def _compile(source, is_cuda, folder):
    """The object file in `folder`, which is kept for as long as the preprocessed text is the same."""
    host = sdist_dir() / read_pin().tree
    includes = [_folder(), EMULATOR.parent, CSRC, host / "ggml/include", host / "ggml/src", host / "vendor"]
    options = [*DEFINES, *(f"-I{path}" for path in includes), *(AS_KERNELS if is_cuda else ())]
    text = as_plain_cpp(_gcc(*options, "-E", "-P", "-xc++", "-", text=source))
    flags = ["-O2"] if str(EMULATOR) in source else ["-Og", *TRAPS]
    output = folder / f"{digest(text, FLAGS, flags)[:16]}.o"
    if not output.exists():
        _gcc(*flags, "-c", "-xc++-cpp-output", "-", "-o", folder / f"{output.stem}.part", text=text)
        output.with_suffix(".part").rename(output)
    return output


def _folder():
    return cache_dir() / "emulator"


def build_program(library, source, folder):
    """A CUDA program of one file."""
    _gcc(_compile(f'#include "{source}"', True, folder), library, "-o", folder / source.stem)
    return folder / source.stem


def launches(log):
    """The type of each launch's arguments."""
    return re.findall(r"^frt-launch flashrt::(\S+)", log, re.MULTILINE)


def _link(build, library):
    folder = library.parent
    folder.mkdir(exist_ok=True)
    for name, ours in HEADERS.items():
        (folder / f"{name}.h").write_text(f'#include "emulator/{ours}.h"\n')
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda unit: _compile(*unit, folder), _sources()))
    for stale in {*folder.glob("*.o"), *folder.glob("*.so")} - set(objects):
        stale.unlink()
    ggml = ("-Wl,--no-as-needed", f"-L{build}", f"-Wl,-rpath,{build}", "-lggml-cpu", "-lggml-base")
    _gcc("-shared", *objects, *ggml, "-Wl,--no-undefined", "-o", library.with_suffix(".part"))
    library.with_suffix(".part").rename(library)


def build_emulator(build):
    """The library, for the ggml in `build`."""
    files = sorted(path for path in (*CSRC.rglob("*"), *EMULATOR.iterdir(), Path(__file__)) if path.is_file())
    library = _folder() / f"{digest(build, read_pin(), *map(Path.read_text, files))[:16]}.so"
    with locked(_folder()):
        if not library.exists():
            _link(build, library)
    return library
