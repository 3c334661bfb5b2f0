"""harness/kernel_bench.py, on ggml's CPU backend and a stand-in for cuBLAS."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from ggml_flashrt.bench.kernels.shapes import SHAPES, Operands, Shape
from ggml_flashrt.bench.kernels.table import Row, format_kernels, run_kernels
from ggml_flashrt.bench.kernels.timing import Timing
from ggml_flashrt.cli import profiling
from ggml_flashrt.host import matching
from ggml_flashrt.host.graph import Gpu
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import counts_by_context

DENSE = Shape("dense", 5, 48, 128)
UP = Shape("up", 7, 32, 64, experts=8, slots=3)
DOWN = replace(UP, part="down", row_per_slot=True, skewed=True)


@pytest.fixture
def rig(faulty, compile_library):
    if faulty.has_cuda:
        pytest.skip("the stand-in for cuBLAS needs a CPU build")
    compile_library(Path(__file__).with_name("cpu_cublas.c"), faulty.stock / "libggml-cuda.so", "-O2")
    return Rig(faulty)


def test_each_side_computes_the_product(rig):
    rows = run_kernels(rig, [DENSE, UP, DOWN])
    for row in rows:
        assert 0 < row.stock.error == row.flashrt.error < 0.01
        assert row.problems == [f"{row.shape.name}: no window took it"]
    assert [row.cublas and row.cublas.error < 0.005 for row in rows] == [True, None, None]


def test_a_wrong_product_from_cublas_is_no_yardstick(rig, monkeypatch):
    monkeypatch.setenv("PLANT_FAULT", "gemm")
    assert "dense-5x48x128: cuBLAS gave a wrong product" in run_kernels(rig, [DENSE])[0].problems


def test_the_table_gives_rates_and_ratios():
    shape = Shape("qkv", 1000, 5000, 2000)
    row = Row(shape, ["p_matmul"], Timing(50e-6, 1e-3, 10**8), Timing(200e-6, 5e-3, 10**8), Timing(40e-6, 3e-3, 0))
    cells = [cell.strip() for cell in format_kernels([row]).splitlines()[-1].split("|")[2:-1]]
    assert cells == ["p_matmul", "50.0", "400.0", "2.00", "200.0", "4.00x", "40.0", "80%", "1.0e-03", "5.0e-03"]
    for error in (6e-3, float("nan")):
        worse = replace(row, flashrt=replace(row.flashrt, error=error))
        assert worse.problems == ["qkv-1000x5000x2000: its error is larger than stock's"]


def test_skewed_routing_has_a_long_tail_and_no_expert_twice():
    shape = Shape("up", 4096, 4, 64, experts=256, slots=6)
    even, skewed = (Operands(replace(shape, skewed=skewed)).ids for skewed in (False, True))
    assert np.bincount(even.ravel()).max() < 150
    assert np.bincount(skewed.ravel()).max() > 2000
    assert np.diff(np.sort(skewed)).all()


def test_each_context_has_its_own_counts():
    log = "frt-stats a fired=2\nfrt-stats b fired=0\nfrt-scratch bytes=9\nfrt-stats a fired=0\nfrt-scratch bytes=0\n"
    assert counts_by_context(log) == [{"a": 2}, {}]


def test_shapes_have_names_of_their_own():
    assert len({shape.name for shape in SHAPES}) == len(SHAPES)


def test_an_unknown_shape_is_refused(run):
    done = run("kernel_bench.py", "-k", "nonsense")
    assert (done.returncode, "no shape's name has 'nonsense'" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(("arch", "flags"), [(89, []), (90, ["--set", "GGML_FLASHRT_AS=120"])])
def test_off_hopper_the_prefill_shapes_are_left_out(faulty, monkeypatch, arch, flags):
    timed = []
    monkeypatch.setattr(matching, "target_gpu", lambda: Gpu(arch, 128, 99 << 10))
    monkeypatch.setattr(profiling, "run_kernels", lambda _rig, shapes: timed.extend(shapes) or [])
    CliRunner().invoke(profiling.kernel_bench, ["-k", "qkv-12", "-k", "qkv-512", *flags])
    assert [shape.tokens for shape in timed] == [128]
    refused = CliRunner().invoke(profiling.kernel_bench, ["-k", "qkv-512", *flags])
    assert (refused.exit_code, "need Hopper" in refused.output) == (2, True)


@pytest.mark.gpu
def test_windows_take_small_shapes_with_no_larger_error(host):
    assert [problem for row in run_kernels(Rig(host), [DENSE, UP, DOWN]) for problem in row.problems] == []
