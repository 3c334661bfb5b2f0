"""Time single NVFP4 products beside stock's kernels and cuBLAS."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.profiling import kernel_bench

if __name__ == "__main__":
    run(kernel_bench)
