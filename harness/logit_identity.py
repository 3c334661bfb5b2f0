"""Check that FlashRT's logits have stock's bits."""

import _paths  # noqa: F401

from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.identity import logit_identity

if __name__ == "__main__":
    run(logit_identity)
