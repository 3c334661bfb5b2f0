"""What a plan means, in numpy. It stands in for the kernels, and works on the graph's own memory."""

from kit.interpreter.attention import run_attention
from kit.interpreter.ffn import run_ffn
from kit.interpreter.mixers import run_recurrent
from kit.interpreter.programs import run_rows
from kit.interpreter.projections import run_heads, run_normed, run_projection

# By a field that tells each kind of plan from the later ones.
RUNNERS = {
    "state": run_recurrent,
    "steps": run_rows,
    "matrix": run_projection,
    "matrices": run_normed,
    "ops": run_heads,
    "routed": run_ffn,
    "q": run_attention,
}


def run_with_windows(graph, backend, matching):
    """Compute a graph as the hook would: each match by its plan, and the other nodes on ggml's `backend`."""
    done = 0
    for match in matching.matches:
        if match.first >= done:  # a stage repeats its window
            graph.compute(backend, range(done, match.first))
            run = next(run for key, run in RUNNERS.items() if key in match.plan)
            run(match.plan)
            done = match.last + 1
    graph.compute(backend, range(done, len(matching.nodes)))
