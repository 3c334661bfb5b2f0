"""Check the reordered windows against a double-precision reference."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.reference import host_reference

if __name__ == "__main__":
    run(host_reference)
