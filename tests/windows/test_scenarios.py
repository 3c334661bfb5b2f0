"""Whether a window takes the work or declines, the result is stock's. Without a GPU this checks the host patches."""

from functools import partial

import pytest

from ggml_flashrt.checks.reference_runs import REFERENCE_ON
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.graph import load_for_recording, recorded_graph
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from kit import scenarios
from kit.adapters import Adapters, write_lora
from kit.cases import FLINT, LLAMA
from kit.judges import agrees_with_reference, same_bits, telling
from kit.matchings import each_form, find, products_left, swallowed
from kit.trials import Outcome

EXACT = STATS_ON | {"GGML_FLASHRT_NO_BATCHED": "1"}
each_scenario = pytest.mark.parametrize(
    "scenario",
    [
        scenarios.adapters_on_and_off,
        scenarios.context_shift,
        scenarios.one_model_after_another,
        scenarios.two_threads,
        scenarios.draft_and_verify,
        scenarios.half_over_rpc,
        pytest.param(scenarios.experts_on_the_cpu, marks=pytest.mark.gpu),
        pytest.param(scenarios.small_expert_cache, marks=pytest.mark.gpu),
    ],
    ids=lambda scenario: scenario.__name__,
)


@pytest.fixture(scope="module")
def files(model_file, tmp_path_factory):
    lora = write_lora(model_file(FLINT), tmp_path_factory.mktemp("adapter") / "lora.gguf")
    return scenarios.Files(model_file(FLINT), model_file(LLAMA), lora)


@pytest.fixture
def play(host, files):
    def play_scenario(scenario, switches, build=host.flashrt):
        return call_in_process(Rig(host, verbose=True), build, partial(scenarios.play, scenario, files), switches)

    return play_scenario


@each_scenario
def test_exact_level_has_stocks_bits(host, play, scenario):
    stock, ours = (play(scenario, EXACT, build) for build in (host.stock, host.flashrt))
    assert list(same_bits(stock.result, ours.result)) == []
    assert ("qkv" in fire_counts(ours.log)) == bool(host.devices)


@pytest.mark.gpu
@each_scenario
def test_reordered_level_has_no_bad_value(play, scenario):
    ours = play(scenario, REFERENCE_ON)
    assert list(agrees_with_reference(Outcome(ours.result, log=ours.log), ["b_qkv"])) == []


@pytest.mark.gpu
@pytest.mark.parametrize("switches", [{}, {"GGML_CUDA_PDL": "0"}, {"GGML_CUDA_DISABLE_GRAPHS": "1"}], ids=str)
def test_repeats_have_the_same_bits(play, switches):
    ours = play(scenarios.twenty_repeats, STATS_ON | switches)
    assert telling(ours.result)
    assert {"moeffn", "b_moeffn"} <= set(fire_counts(ours.log))


@pytest.mark.gpu
@pytest.mark.alone
def test_a_nearly_full_gpu_runs_what_stock_runs(host, play):
    ran = 0
    for spare_mib in (512, 256, 128, 64, 32, 16):
        scenario = partial(scenarios.nearly_full_gpu, spare_mib << 20)
        try:
            stock = play(scenario, {}, host.stock)
        except UserError:
            break
        assert list(same_bits(stock.result, play(scenario, EXACT).result)) == []
        reordered = play(scenario, {}).result
        assert reordered.shape == stock.result.shape
        assert telling(reordered)
        ran += 1
    assert ran


@each_form
@pytest.mark.parametrize(("lora", "vector"), [(1, 0), (0, 1), (1, 1)])
def test_windows_skip_no_node_of_an_adapter(host, llama, files, tokens, lora, vector):
    with load_for_recording(llama, files.moe) as model:
        switch = partial(Adapters(model, files.lora).switch, lora=lora, vector=vector)
        with recorded_graph(Probe(host.probe), model, tokens, prepare=switch) as graph:
            graph.spread()
            matching = graph.match()
    left = [node.op for node in matching.left_to_stock()]
    # An adapted block has 4 attention matrices, 3 shared ones and 3 of experts; each gets two products.
    assert (left.count("MUL_MAT") >= 2 * 2 * 7, left.count("MUL_MAT_ID")) == (bool(lora), 2 * 2 * 3 * lora)
    # An adapter's nodes stand between the projections, so that only the first stays with the norm.
    starts = [match for match in matching.matches if match.window.endswith("qkv")]
    products = [
        len(find(matching, each, "MUL_MAT")) for each in starts if "attn" in matching.nodes[each.first + 1].name
    ]
    assert products == [3] * (FLINT.layers - 2 * lora) + [1] * 2 * lora
    assert (products_left(matching), swallowed(matching)) == ([], [])
