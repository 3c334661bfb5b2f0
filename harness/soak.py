"""Soak the server in mixed traffic through the official OpenAI client."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.soak import soak

if __name__ == "__main__":
    run(soak)
