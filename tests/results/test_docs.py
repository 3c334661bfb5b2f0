"""The figures here are made up, and never leave the test's folder."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from ggml_flashrt import layout
from ggml_flashrt.bench.runner import Row, Speed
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
        Row(Point("Decode", "depth", depth, 1, 1, depth), Speed.of([100.0]), Speed.of([flashrt]), flashrt / 100, 1000)
        for depth in (0, 4096)
    ]
    setup = {"gpus": ["Made-up GPU"], "driver": "1.2", "cuda": "3.4", "host": "abc", "overlay_sha256": "f" * 64}
    results = {"model": MODEL, "variables": {}, "commands": [["llama-bench", "-p", "0"]], "bandwidth": 1e12}
    report = make_report("throughput", None, **setup, **results, rows=rows) | changes
    (project / RESULTS / "a.json").write_text(json.dumps(report))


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
