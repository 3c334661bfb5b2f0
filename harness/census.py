"""List the kernels of a step, in stock and in FlashRT."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.profiling import census

if __name__ == "__main__":
    run(census)
