"""Run the host's operator tests on the patched build."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.operators import backend_ops

if __name__ == "__main__":
    run(backend_ops)
