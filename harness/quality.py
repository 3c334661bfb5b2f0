"""Judge logits or saved arrays against a 16-bit reference."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.quality import quality

if __name__ == "__main__":
    run(quality)
