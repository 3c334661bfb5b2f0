from contextlib import contextmanager
from functools import cache

import pytest

from ggml_flashrt.host.graph import H100, load_for_recording, recorded_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.rig import ignored_variables
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.synth import synthesize
from kit.emulator import build_emulator
from kit.expected import expected_windows
from kit.judges import Verdict
from kit.runner import Runner


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """A function from a `Preset` to the path of its model."""

    @cache
    def write(preset):
        path = tmp_path_factory.mktemp(preset.family) / "model.gguf"
        synthesize(preset, path)
        return path

    return write


@pytest.fixture
def record(host, llama, model_file, monkeypatch):
    """A context manager that gives the graph of a case's batch, with memory of its own for each node."""
    for name in ignored_variables():
        monkeypatch.delenv(name)

    @contextmanager
    def record_graph(case, tokens, sequences=1, spread=True):
        with (
            load_for_recording(llama, model_file(case.preset)) as model,
            recorded_graph(Probe(host.probe), model, tokens, sequences, **case.context) as graph,
        ):
            if spread:
                graph.spread()
            yield graph

    return record_graph


@pytest.fixture
def match(record):
    """A function that gives what the matchers make of a case's batch."""

    def match_batch(case, tokens, sequences=1, gpu=H100):
        with record(case, tokens, sequences) as graph:
            return graph.match(gpu)

    return match_batch


@pytest.fixture
def runner(host, model_file):
    return Runner(host, model_file)


@pytest.fixture(scope="session")
def emulated(host):
    """The variables with which a process of the patched build runs the kernels in the emulator."""
    return {"LD_PRELOAD": str(build_emulator(host.flashrt)), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """The variables that send kernels there."""
    return request.getfixturevalue("emulated") if request.param == "emulator" else {}


@pytest.fixture
def verdict():
    problems = Verdict()
    yield problems
    problems.conclude()  # in case the test did not


@pytest.fixture(scope="session")
def due(host, model_file):
    """A function that lists the windows due in a case on this GPU, in the forms that have the given prefixes."""

    def windows(case, *prefixes, attention=False):
        model, found = check_model(model_file(case.preset)), []
        for prefix in prefixes:
            excused = [name.removeprefix(prefix) for name in case.excused if name.startswith(prefix)]
            names = [name for name in case.windows if name not in excused] or expected_windows(model, excused)
            if not prefix:
                names += [*case.also, "rows"]  # every model picks its output rows
            elif attention and "attn" not in excused:
                names.append("attn")
            if prefix != "p_" or host.on_hopper:
                found += [prefix + name for name in names]
        return found

    return windows
