"""Generate the measured tables and the plot of the README and the docs."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "harness" / "_paths.py"))

    from ggml_flashrt.cli.entry import run
    from ggml_flashrt.cli.update_docs import update_docs

    run(update_docs)
