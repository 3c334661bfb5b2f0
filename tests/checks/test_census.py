"""harness/census.py, with real steps on the CPU and a scripted CUPTI."""

import json
from pathlib import Path

import pytest

from ggml_flashrt.bench.census import Census, Kernel, Work
from ggml_flashrt.bench.cupti import kernel_name
from ggml_flashrt.host import matching
from ggml_flashrt.host.graph import Gpu

STOCK_NVFP4 = "_Z13mul_mat_vec_qIL9ggml_type40ELi1ELb0EEvPKvPf"
STOCK_Q8_0 = "_Z13mul_mat_vec_qIL9ggml_type8ELi1ELb0EEvPKvPf"
WINDOW = "_ZN7flashrt12_GLOBAL__N_16matvecILi2EEEvPf"


@pytest.fixture
def census(faulty, run, tiny_model, compile_library, tmp_path):
    library = compile_library(Path(__file__).with_name("scripted_cupti.c"), tmp_path / "libcupti.so")

    def take(stock, flashrt, *flags):
        arguments = ("-m", tiny_model("llama"), "--cupti", library, "--depth", 20, *flags)
        return run("census.py", *arguments, PLANT_STOCK=" ".join(stock), PLANT_FLASHRT=" ".join(flashrt))

    return take


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (STOCK_NVFP4, "mul_mat_vec_q<NVFP4>"),
        (STOCK_Q8_0, "mul_mat_vec_q<Q8_0>"),
        (WINDOW, "flashrt::matvec"),
        ("nvjet_tst_128x64", "nvjet_tst_128x64"),
    ],
)
def test_a_symbol_becomes_a_short_name(symbol, name):
    assert kernel_name(symbol.encode()) == name


def test_launches_and_times_are_those_of_one_step(census, tmp_path):
    flags = ("--sequences", 3, "--ub", 16, "--json", tmp_path / "census.json")
    done = census([STOCK_Q8_0, STOCK_NVFP4, STOCK_NVFP4], [STOCK_Q8_0, WINDOW], *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    works = json.loads((tmp_path / "census.json").read_text())["works"]
    assert [each["work"]["name"] for each in works] == ["decode of 3", "prefill of 16"]
    for work in works:
        assert [(each["name"], each["launches"]) for each in work["stock"]] == [
            ("mul_mat_vec_q<NVFP4>", 4),
            ("mul_mat_vec_q<Q8_0>", 2),
        ]
        assert [each["seconds"] for each in work["flashrt"]] == pytest.approx([6e-6, 6e-6])


@pytest.mark.parametrize(
    ("stock", "flashrt", "problem"),
    [
        ([STOCK_NVFP4], [WINDOW, STOCK_NVFP4], "mul_mat_vec_q<NVFP4> is still launched, 2 times a step"),
        ([STOCK_NVFP4], [], "nothing was shown"),
        ([STOCK_Q8_0], [WINDOW], "nothing was shown"),
    ],
)
def test_a_kernel_left_over_or_an_empty_trace_fails(census, stock, flashrt, problem):
    done = census(stock, flashrt, "--sequences", 1)
    assert (done.returncode, problem in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.parametrize(("left", "status"), [(1, 0), (2, 1)])
def test_products_that_the_matchers_leave_to_stock_may_stay(census, left, status):
    """With `matvec` off, stock keeps the last layer's output projection."""
    flags = ("--sequences", 1, "--set", "GGML_FLASHRT_NO_MATVEC=1")
    assert census([STOCK_NVFP4] * 2, [WINDOW, *[STOCK_NVFP4] * left], *flags).returncode == status


@pytest.mark.parametrize(("arch", "tokens", "fails"), [(89, 129, False), (89, 128, True), (90, 129, True)])
def test_only_prefill_off_hopper_may_leave_every_product_to_stock(monkeypatch, arch, tokens, fails):
    monkeypatch.setattr(matching, "target_gpu", lambda: Gpu(arch, 128, 99 << 10))
    kernels = [Kernel("mul_mat_q<NVFP4>", 1, 1e-6)]
    assert bool(Census(Work("prefill", 1, tokens, 0), kernels, kernels, taken=()).problems) == fails


def test_so_may_prefill_on_a_hopper_that_stands_in(census):
    assert census([STOCK_NVFP4], [STOCK_NVFP4], "--ub", 129, "--depth", 0).returncode == 1
    assert (
        census([STOCK_NVFP4], [STOCK_NVFP4], "--ub", 129, "--depth", 0, "--set", "GGML_FLASHRT_AS=89").returncode == 0
    )


def test_a_missing_library_is_named(census):
    done = census([], [], "--cupti", "no-such-library.so")
    assert done.returncode == 2
    assert "no-such-library.so" in done.stderr
    assert "with --cupti" in done.stderr


@pytest.mark.gpu
def test_stocks_nvfp4_kernels_are_gone(host, run, tiny_model):
    done = run("census.py", "-m", tiny_model("flint"), "--sequences", 1, "--sequences", 8)
    assert done.returncode == 0, done.stdout + done.stderr
