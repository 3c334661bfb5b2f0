from pathlib import Path

import click
import pytest

from ggml_flashrt.bench.floor import floor_speed
from ggml_flashrt.bench.plot import draw_plot
from ggml_flashrt.bench.runner import measure
from ggml_flashrt.bench.steps import steps_sweep
from ggml_flashrt.bench.sweeps import Point, batched_sweep, depth_sweep, prefill_sweep, prompt_sweep
from ggml_flashrt.bench.tables import format_tables
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.hyperparameters import hyperparameters
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.layout import model_tensors
from ggml_flashrt.models.presets import PRESETS

SWEEP = batched_sweep([1, 8], prompt=1000, generated=128, context=131072)
# Notes its build in a shared log, and gets faster with each process, as a warming machine would.
BATCHED_BENCH = """
build = os.path.dirname(sys.argv[0])
with open(build + "/../legs", "a+") as legs:
    print(os.path.basename(build), file=legs)
    legs.seek(0)
    drift = len(legs.readlines())
for sequences in {sequences}:
    print(json.dumps({{"pl": sequences, "speed_tg": {speed} * sequences + drift, "speed_pp": 1000 + drift}}))
"""


@pytest.fixture
def measure_fakes(tmp_path, write_program, tiny_model):
    def run(stock=(1, 8), flashrt=(1, 8), once=False):
        builds = Builds(tmp_path)
        for build, sequences, speed in ((builds.stock, stock, 97.5), (builds.flashrt, flashrt, 297.5)):
            write_program(build / "llama-batched-bench", BATCHED_BENCH.format(sequences=sequences, speed=speed))
        return measure(Rig(builds), check_model(tiny_model("flint")), SWEEP, 3e12, once=once)

    return run


def test_four_legs_cancel_drift_and_fill_two_tables(measure_fakes, tmp_path):
    rows = measure_fakes()
    assert (tmp_path / "legs").read_text().split() == ["stock", "flashrt", "flashrt", "stock"]
    decode, prefill = format_tables(rows, 3e12).replace(" ", "").split("Batchedprefill")
    assert "|1|100.0|300.0|3.00x|+200%|3.0%,0.3%|" in decode
    assert "|8|1,002.5|1,002.5|1.00x|+0%|" in prefill


def test_one_run_of_each_build_claims_no_spread(measure_fakes, tmp_path):
    assert "one run, one run" in format_tables(measure_fakes(once=True), None)
    assert (tmp_path / "legs").read_text().split() == ["stock", "flashrt"]


@pytest.mark.parametrize(("build", "status"), [("stock", 2), ("flashrt", 1)])
def test_a_missing_result_is_not_passed_over(measure_fakes, build, status):
    with pytest.raises(click.ClickException, match="gave 1 of 2 results") as caught:
        measure_fakes(**{build: (1,)})
    assert caught.value.exit_code == status


def test_the_plot_has_a_panel_for_each_table(measure_fakes, tmp_path):
    pytest.importorskip("matplotlib")
    draw_plot(measure_fakes(), "a $model$", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert all(text in picture for text in ("a $model$", "Batched decode", "Batched prefill", "bandwidth floor"))


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        (batched_sweep([1, 2], prompt=4, generated=2, context=512), [1, 1, 2, 2]),
        (depth_sweep([0, 4], repetitions=1, generated=2), [0, 4]),
        (prefill_sweep([4, 8], repetitions=1, prompt=8), [4, 8]),
        (prompt_sweep([3, 9], repetitions=1), [3, 9]),
        (steps_sweep([1, 3, 130], depth=5), [1, 3, 130]),
    ],
)
def test_the_real_programs_take_the_sweeps(host, tiny_model, sweep, values):
    rows = measure(Rig(host), check_model(tiny_model("llama")), sweep, None)
    assert [row.point.value for row in rows] == values
    assert all(len(row.stock.runs) == len(row.flashrt.runs) == 2 for row in rows)


# Worked out apart from this code, from Flint's shapes at 3.15 TB/s.
@pytest.mark.parametrize(
    ("tokens", "sequences", "depth", "speed"),
    [(1, 1, 0, 2170), (1, 1, 8192, 1830), (1, 1, 100_000, 720), (8, 8, 1064, 4900), (64, 64, 1064, 9200)],
)
def test_flints_floor(tokens, sequences, depth, speed):
    flint = PRESETS["flint"]
    model = Model("flint", tuple(model_tensors(flint)), hyperparameters(flint), (Path(),))
    assert floor_speed(model, Point("", "", 0, tokens, sequences, depth), 3.15e12) == pytest.approx(speed, rel=0.02)
