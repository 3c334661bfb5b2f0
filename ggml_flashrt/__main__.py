"""`python -m ggml_flashrt`."""

from ggml_flashrt.cli.main import main

main()
