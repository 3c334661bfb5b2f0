import os
import sys
from pathlib import Path

import pytest

from ggml_flashrt import layout
from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.host.binding import binding_dir
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.provenance import Origin, write_origin

DENSE_WINDOWS = ("qkv", "qkrope", "oproj", "matvec", "denseffn", "rows", "lmhead")
LLAMA_BENCH = """
if "--list-devices" in sys.argv:
    print(f"Available devices:\\n  CUDA0: Made-up GPU (81559 MiB, {os.environ.get('PLANT_FREE_MIB', 100)} MiB free)")
    if "PLANT_SECOND_GPU" in os.environ:
        print("  CUDA1: Made-up GPU (81559 MiB, 100 MiB free)")
else:
    depths = sys.argv[sys.argv.index("-d") + 1].split(",") if "-d" in sys.argv else [0]
    for depth in depths:
        print(json.dumps({"n_depth": int(depth), "n_ubatch": 512, "avg_ts": SPEED}))
"""
BATCHED_BENCH = """
for count in map(int, sys.argv[sys.argv.index("-npl") + 1].split(",")):
    print(json.dumps({{"pl": count, "speed_tg": {speed} * count, "speed_pp": 10 * {speed}}}))
"""


@pytest.fixture
def faulty(host, tmp_path, monkeypatch, compile_library, write_program):
    """Prebuilt builds that claim a GPU. Both compute with stock's code; in `flashrt`, faulty_llama.c is in front."""
    builds = Builds(tmp_path / "builds")
    for build, speed in ((builds.stock, 100), (builds.flashrt, 250)):
        build.mkdir(parents=True)
        for file in host.stock.iterdir():
            (build / file.name).symlink_to(file)
        write_program(build / "llama-bench", LLAMA_BENCH.replace("SPEED", str(speed)))
    builds.probe.symlink_to(host.probe)
    builds.python.symlink_to(binding_dir(host))
    shim = builds.flashrt / "libllama.so"
    shim.unlink()
    source = Path(__file__).with_name("faulty_llama.c")
    compile_library(source, shim, "-Wl,--no-as-needed", host.stock / "libllama.so", "-ldl")

    monkeypatch.setenv(PREBUILT_VARIABLE, str(builds.root))
    monkeypatch.setenv("PLANT_STATS", "".join(f"frt-stats {window} fired=3\n" for window in DENSE_WINDOWS))
    return builds


@pytest.fixture
def planted(faulty, host, tmp_path, monkeypatch, compile_library):
    """`faulty`, with faulty_windows.c in front, room on the GPU, and a cache of their own."""
    source, stock = Path(__file__).with_name("faulty_windows.c"), host.stock / "libllama.so"
    compile_library(source, faulty.flashrt / "libllama.so", "-Wl,--no-as-needed", stock, "-ldl")
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "a cache"))
    monkeypatch.setenv("PLANT_FREE_MIB", "8000")
    return faulty


@pytest.fixture
def gpu(faulty, write_program, tmp_path, compile_library, monkeypatch):
    """The faulty builds, with a batched benchmark, and a driver whose GPU has a bandwidth."""
    for build, speed in ((faulty.stock, 100), (faulty.flashrt, 250)):
        write_program(build / "llama-batched-bench", BATCHED_BENCH.format(speed=speed))
    compile_library(layout.PROJECT / "tests/host/h100_driver.c", tmp_path / "libcuda.so.1")
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    write_origin(faulty.flashrt, Origin("a-commit", "13.0", "f" * 64))
    if not (faulty.stock / "libggml-cuda.so").exists():  # CUDA builds need the real driver
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    return faulty


@pytest.fixture
def mock_server(write_program):
    """A function that makes a build's llama-server mock_server.py, with its plan in the file `plan`."""

    def install(build, plan):
        command = [sys.executable, str(Path(__file__).with_name("mock_server.py")), str(plan)]
        write_program(build / "llama-server", f"os.execv({sys.executable!r}, {command})")

    return install
