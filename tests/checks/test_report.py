import json
import os
from pathlib import Path

from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.host.binding import LIBRARY_VARIABLE
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.rig import Rig


def test_a_result_names_its_origin_and_no_path(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Path("private folder/a model.gguf")
    model.parent.mkdir()
    model.touch()
    message = "3/4 of " + "x" * 5000
    rig = Rig(host, {"LLAMA_CACHE": str(tmp_path)})
    write_report(
        Path("r.json"), "test", rig, model=str(model), runs=[{"flags": ("-md", str(model.resolve()), message)}]
    )
    text = Path("r.json").read_text()
    report = json.loads(text)
    assert (report["model"], report["runs"]) == (model.name, [{"flags": ["-md", model.name, message]}])
    assert str(tmp_path) not in text
    assert str(host.root) not in text
    assert (report["host"], len(report["overlay_sha256"])) == (read_pin().commit, 64)
    assert (report["cuda"] is not None, report["driver"] is not None) == (host.has_cuda, bool(report["gpus"]))


def test_loading_the_binding_adds_no_variable_to_a_result(host, llama):
    assert LIBRARY_VARIABLE in os.environ
    assert LIBRARY_VARIABLE not in Rig(host).variables()


def test_progress_leaves_an_earlier_result_whole_and_ends_with_the_check(host, tmp_path):
    result, progress = tmp_path / "r.json", tmp_path / "r.json.partial"
    result.write_text("earlier")
    write_progress(result, "test", Rig(host), rows=[1])
    kept = json.loads(progress.read_text())
    assert (result.read_text(), kept["rows"], kept["unfinished"], "passed" in kept) == ("earlier", [1], True, False)
    write_report(result, "test", Rig(host), rows=[1, 2])
    assert list(tmp_path.iterdir()) == [result]
    assert "unfinished" not in json.loads(result.read_text())
