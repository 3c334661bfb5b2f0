"""Measure draft-and-verify rounds in stock and in FlashRT."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.served import drafted_bench

if __name__ == "__main__":
    run(drafted_bench)
