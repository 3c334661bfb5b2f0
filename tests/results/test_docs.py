"""The figures here are made up, and never leave the test's folder."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from ggml_flashrt import layout
from ggml_flashrt.bench.kernels.shapes import Shape
from ggml_flashrt.bench.kernels.table import Row as KernelRow
from ggml_flashrt.bench.kernels.timing import Timing
from ggml_flashrt.bench.runner import Row, Speed
from ggml_flashrt.bench.served.loads import Load
from ggml_flashrt.bench.served.report import SweepReport
from ggml_flashrt.bench.served.verdict import RATE, ROUNDS, SHARE, TIME, Figure, LoadResult
from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.checks.report import make_report
from ggml_flashrt.cli.update_docs import update_docs
from ggml_flashrt.results.docs import CLOSING, PLOT, RESULTS

pytest.importorskip("matplotlib")

MODEL = "<b>$\\frac$ | *a*\x01 模型.gguf"
README = f"""Before.
<!-- results: headline a.json "*depth 4,096" -->
old figures
{CLOSING}
Between.
<!-- results: plot a.json -->
{CLOSING}
After.
"""
POINT = {"table": "Decode", "axis": "depth", "value": 4096, "tokens": 1, "sequences": 1, "depth": 4096}
ROW = {"point": POINT, "stock": {"runs": [1]}, "flashrt": {"runs": [2]}, "floor": None}


def write_result(project, flashrt=300.0, **changes):
    rows = [
        Row(Point("Decode", "depth", depth, 1, 1, depth), Speed.of([100.0] * 2), Speed.of([flashrt] * 2), 3, 1000)
        for depth in (0, 4096)
    ]
    results = {"model": MODEL, "commands": [["llama-bench", "-p", "0"]], "bandwidth": 1e12, "rows": rows}
    write_file(project, "a.json", "throughput", **results | changes)


def write_file(project, name, check, **results):
    setup = {"gpus": ["Made-up GPU"], "driver": "1.2", "cuda": "3.4", "host": "abc", "overlay_sha256": "f" * 64}
    (project / RESULTS / name).write_text(json.dumps(make_report(check, None, **setup | {"variables": {}} | results)))


def write_served(project, problems=(), speedup=4.0, **changes):
    figures = [Figure("first token", TIME, [8, 2, 8], speedup), Figure("output", RATE, [90, 400, 110], speedup)]
    loads = [LoadResult(Load(32, 1000, 128, 32, 32), figures, None)]
    sweep = SweepReport("clients", ("-np", "32"), ["stock", "FlashRT", "stock"], [], loads, list(problems))
    write_file(project, "b.json", "served", **{"model": MODEL, "window": None, "sweeps": [sweep]} | changes)


def generated(project, marker):
    """The outcome of an update with this one block in the README, and the README without its spaces."""
    (project / "README.md").write_text(f"<!-- results: {marker} -->\n{CLOSING}\n")
    return update(project), (project / "README.md").read_text().replace(" ", "")


@pytest.fixture
def project(tmp_path):
    (tmp_path / RESULTS).mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(README)
    (tmp_path / "docs/performance.md").write_text(f"<!-- results: tables a.json -->\n{CLOSING}\n")
    write_result(tmp_path)
    return tmp_path


def update(project, *arguments):
    return CliRunner().invoke(update_docs, ["--project", str(project), *arguments], catch_exceptions=False)


def test_blocks_follow_the_results_and_the_rest_stays(project):
    assert update(project, "--check").exit_code == 1
    assert (project / "README.md").read_text() == README
    assert "other kernels" in update(project).stderr
    readme = (project / "README.md").read_text()
    assert "|Decode,depth4,096|100.0|300.0|3.00x|" in readme.replace(" ", "")
    assert "depth 0" not in readme
    assert "old figures" not in readme
    assert "driver 1.2, CUDA 3.4, llama.cpp abc, overlay ffffffffffff" in readme
    assert readme.startswith("Before.\n")
    assert f"{CLOSING}\nBetween.\n" in readme
    assert readme.endswith(f"({PLOT})\n\n{CLOSING}\nAfter.\n")
    assert "|0|100.0|300.0|3.00x|+200%|0.0%,0.0%|30%|" in (project / "docs/performance.md").read_text().replace(" ", "")
    assert update(project, "--check").exit_code == 0

    write_result(project, flashrt=400.0)
    done = update(project, "--check")
    assert (done.exit_code, done.stdout.count("out of date")) == (1, 3)


def test_one_block_takes_swept_and_served_rates(project):
    write_served(project)
    _, readme = generated(project, 'tables a.json b.json "Served*" "*depth 0"')
    assert readme.index("|32|100.0|400.0|4.00x|+300%|20.0%,onerun|unknown|") < readme.index("|0|100.0|300.0|")
    assert "llama-bench-p0\nllama-server-np32" in readme
    assert "firsttoken" not in readme and "4,096" not in readme


def test_drafted_rounds_get_a_table_for_each_drafter_and_their_own_unit(project):
    def sweep(drafter, ours):
        figures = [Figure("rounds", ROUNDS, [49, ours, 51], ours / 50), Figure("drafts accepted", SHARE, [0, 0, 0])]
        loads = [LoadResult(Load(1, 8000, 256, 1, 3, drafter), figures, 3)]
        return SweepReport(f"drafts by {drafter}", (), ["stock", "FlashRT", "stock"], [], loads, [])

    write_served(project, sweeps=[sweep("MTP", 100), sweep("n-grams", 75)])
    done, readme = generated(project, "tables b.json")
    assert done.exit_code == 0, done.stderr
    by_mtp, by_ngrams = readme.split("Servedroundswith")[1:]
    assert by_mtp.startswith("MTP") and "|8,000|50.0|100.0|2.00x|" in by_mtp
    assert by_ngrams.startswith("n-grams") and "|8,000|50.0|75.0|1.50x|" in by_ngrams
    assert "|stockrounds/s|" in by_mtp and "tok/s" not in readme and "accepted" not in readme
    assert "|stockrounds/sortok/s|" in generated(project, "headline b.json a.json")[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"problems": ["tokens differ"]}, "a run that failed"),
        ({"speedup": None}, "timed nothing"),
        ({"window": "qkv"}, "not with stock"),
        ({"model": "other.gguf"}, "another model or setup"),
        ({"variables": {"FRT_ATTNDEC": "1"}}, "another model or setup"),
    ],
)
def test_a_served_result_that_does_not_belong_is_refused(project, changes, cause):
    write_served(project, **changes)
    done, _ = generated(project, "headline a.json b.json")
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


def test_where_the_library_lay_is_no_part_of_the_setup(project):
    write_served(project, variables={"LLAMA_CPP_LIB_PATH": "flashrt"})
    done, readme = generated(project, "headline b.json a.json")
    assert (done.exit_code, "LLAMA" in readme) == (0, False), done.stderr


def test_a_block_of_single_products(project):
    timings = (Timing(50e-6, 1e-3, 10**8), Timing(200e-6, 5e-3, 10**8))
    rows = [KernelRow(Shape(part, 1000, 5000, 2000), ["p_matmul"], *timings, None) for part in ("qkv", "ffn")]
    write_file(project, "k.json", "kernel-bench", rows=rows)
    _, readme = generated(project, 'kernels k.json "qkv-*"')
    assert "|qkv-1000x5000x2000|p_matmul|50.0|400.0|2.00|200.0|4.00x|||1.0e-03|5.0e-03|" in readme
    assert "ffn" not in readme and "randomoperandsonMade-upGPU" in readme
    assert "is not version 1 of ggml-flashrt/kernel-bench" in generated(project, "kernels a.json")[0].stderr

    write_file(project, "k.json", "kernel-bench", rows=[replace(rows[0], windows=["<b>"])])
    assert "no product has" in generated(project, "kernels k.json")[0].stderr


def test_random_weights_are_named(project):
    assert "randomweights" not in generated(project, "headline a.json")[1]
    write_result(project, random_weights=True)
    assert "(randomweights)onMade-upGPU" in generated(project, "headline a.json")[1]


def test_a_models_name_stays_text(project):
    update(project)
    assert r"\<b\>\$\\frac\$ \| \*a\*" in (project / "README.md").read_text()
    assert MODEL.replace("\x01", "\ufffd") in "".join(ElementTree.parse(project / PLOT).getroot().itertext())


def test_files_saved_on_windows_are_up_to_date_too(project):
    update(project)
    for path in (project / "README.md", project / PLOT, project / RESULTS / "a.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert update(project, "--check").exit_code == 0


@pytest.mark.parametrize(
    ("readme", "changes", "cause"),
    [
        (README.replace(CLOSING, "", 1), {}, "line 2: the block has no end"),
        (README.replace("plot a", "polt a"), {}, "line 6: the marker is malformed"),
        (README.replace('096"', "096"), {}, "line 2: the marker is malformed"),
        (README.replace("4,096", "5"), {}, "no row matches"),
        (README.replace("headline", "plot"), {}, "room for one plot"),
        (README.replace("a.json", "b.json"), {}, "b.json: No such file"),
        (README, {"passed": False}, "a run that failed"),
        (README, {"overlay_sha256": None}, "does not name its overlay_sha256"),
        (README, {"version": 2}, "is not version 1"),
        (README, {"rows": [{}]}, "is damaged (it lacks 'point')"),
        (README, {"rows": [ROW | {"stock": {"runs": [0]}}]}, "0 is not a positive number"),
        (README, {"rows": [ROW | {"floor": "1,000"}]}, "'1,000' is not a positive number"),
        (README, {"rows": [ROW | {"point": POINT | {"table": "<b>"}}]}, "no sweep has the point"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_input_changes_nothing(project, readme, changes, cause):
    (project / "README.md").write_text(readme)
    write_result(project, **changes)
    done = update(project)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
    assert (project / "README.md").read_text() == readme
    assert not (project / PLOT).exists()


@pytest.mark.skipif(layout.PREBUILT.exists(), reason="a bundle has no docs")
def test_our_own_pages_are_up_to_date(run):
    done = run("../qualification/update_docs.py", "--check")
    assert done.returncode == 0, done.stdout + done.stderr


def write_summary(project, name, **changes):
    points = [Point("Batched decode", "sequences", n, n, n, 0) for n in (1, 8)] + [Point("Prefill", "n", 1, 512, 1, 0)]
    rows = [
        Row(point, Speed.of([100.0]), Speed.of([speed]), 0, None)
        for point, speed in zip(points, (120, 130, 175), strict=True)
    ]
    facts = {"model": f"{name}.gguf", "preset": None, "architecture": "qwen35moe", "layers": 40, "against": None}
    facts |= {"weight_types": ["NVFP4", "Q8_0"], "cache": {"k": "f16", "v": "f16"}, "weight_share": 0.39}
    write_file(project, f"g-{name}.json", "compare", **facts | {"random_weights": True, "rows": rows} | changes)


def test_gains_have_a_row_for_each_file(project):
    write_summary(project, "qwen35-35b")
    write_summary(project, "mine|", cache={"k": "q8_0", "v": "q8_0"}, overlay_sha256="e" * 64)
    done, readme = generated(project, "gains g-*.json")
    assert done.exit_code == 0, done.output
    assert "|qwen35-35b|NVFP4,Q8\\_0|f16|39%|100|1.20x|1.30x|1.75x|unknown|ffffffffffff|" in readme
    assert "|mine\\||NVFP4,Q8\\_0|q8\\_0|39%|100|1.20x|1.30x|1.75x|unknown|eeeeeeeeeeee|" in readme
    assert "againststockonthesamefile,withrandomweights,onMade-upGPU:driver1.2" in readme


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layers": 4}, "measure the whole preset"),
        ({"against": "other.gguf"}, "without --against"),
        ({"rows": [ROW]}, "compare --summary"),
        ({"gpus": ["Another GPU"]}, "another GPU or setup"),
        ({"variables": {"FRT_ATTNDEC": "1"}}, "another GPU or setup"),
        ({"passed": False}, "a run that failed"),
    ],
)
def test_gains_take_only_like_measurements_of_whole_files(project, changes, cause):
    write_summary(project, "mine")
    write_summary(project, "qwen35-35b", **changes)
    done, _ = generated(project, "gains g-*.json")
    assert (done.exit_code, cause in done.stderr) == (2, True)
