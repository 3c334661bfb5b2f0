"""What the overlay's matchers make of a model's graphs."""

from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.binding import captured_log, load_binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import Gpu, Matching, load_for_recording, recorded_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.tools import cause

# Tokens, and the sequences that they belong to.
BATCHES = {"1 token": (1, 1), "8 tokens, one for each of 8 sequences": (8, 8), "512 tokens of one prompt": (512, 1)}


def match_model(builds: Builds, path: Path, gpu: Gpu) -> dict[str, Matching]:
    """What the matchers make of each of the `BATCHES`, under this process's switches."""
    llama, probe = load_binding(builds.flashrt), Probe(builds.probe)
    matchings = {}
    with captured_log(llama) as log:
        try:
            with load_for_recording(llama, path) as model:
                for name, (tokens, sequences) in BATCHES.items():
                    with recorded_graph(probe, model, tokens, sequences) as graph:
                        graph.spread()
                        matchings[name] = graph.match(gpu)
        except UserError as error:
            reason = cause("".join(log))
            raise UserError(f"llama.cpp cannot decode {path}: {reason}; give a model that it supports.") from error
    return matchings
