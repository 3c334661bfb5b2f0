"""Measure the throughput of stock and FlashRT."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.throughput import batched_bench

if __name__ == "__main__":
    run(batched_bench)
