"""Measure what clients of llama-server get from stock and from FlashRT."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.served import served_bench

if __name__ == "__main__":
    run(served_bench)
