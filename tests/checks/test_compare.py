import base64
import json
import shutil
from html.parser import HTMLParser

import pytest

from ggml_flashrt.bench.plot import can_plot
from ggml_flashrt.checks import preset_model
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.results.stored import read_speeds

HOSTILE = """<img src=x onerror="alert(1)"> $\\frac$ {{ 7*7 }} &amp;"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def plots(self):
        """Everything that the page loads, which must be pictures inside it."""
        sources = [value for _, names in self.tags for name, value in names.items() if name in ("src", "href")]
        assert all(source.startswith("data:image/svg+xml;base64,") for source in sources)
        return [base64.b64decode(source.partition(",")[2]).decode() for source in sources]


@pytest.fixture
def compare(run, tmp_path):
    def run_compare(*arguments, **variables):
        outputs = ("--json", tmp_path / "report", "--report", tmp_path / "report.html")
        done = run("ggml-flashrt", "compare", "--quick", *outputs, *arguments, **variables)
        assert (tmp_path / "report.html").exists(), done.stderr
        return done, json.loads((tmp_path / "report").read_text()), Page(tmp_path / "report.html")

    return run_compare


def test_with_no_gpu_there_is_no_speedup(host, compare):
    done, report, page = compare(CUDA_VISIBLE_DEVICES="", **{PREBUILT_VARIABLE: host.root})
    assert done.returncode == 0
    for text in (done.stdout, page.text):
        assert "no window can run" in text
        assert "pass (fallback)" in text
        assert "tok/s" not in text
        assert "PASSED" not in text
    assert (report["preset"], report["windows_ran"], report["rows"]) == ("flint-tiny", False, [])


@pytest.mark.usefixtures("gpu")
def test_speed_follows_a_passed_identity_check(compare, tiny_model, tmp_path):
    model = shutil.copy(tiny_model("llama"), tmp_path / f"{HOSTILE}\x1b\udcff.gguf")
    done, report, page = compare("-m", model, "--set", f"NOTE={HOSTILE}")
    assert done.returncode == 0
    assert done.stdout.index("qkv=3") < done.stdout.index("2.50x")
    assert {row.speedup for row in read_speeds(tmp_path / "report").rows} == {2.5}
    for text in (f"PASSED: {HOSTILE}", f"NOTE={HOSTILE}", "Made-up GPU", report["driver"], "f" * 64, "3,200.08,000.0"):
        assert text in page.text
    assert str(tmp_path) not in page.text + json.dumps(report)
    if can_plot():
        depth, batch = page.plots
        assert all(f">{text}<" in depth for text in ("depth", "8,192", "bandwidth floor"))
        assert all(f">{text}<" in batch for text in ("sequences", "32", "bandwidth floor"))


@pytest.mark.usefixtures("gpu")
def test_wrong_logits_get_no_speedup(compare, tiny_model):
    done, report, page = compare("-m", tiny_model("llama"), PLANT_FAULT="bit")
    assert (done.returncode, report["passed"], report["rows"]) == (1, False, [])
    assert ("p", {"class": "verdict bad"}) in page.tags
    for text in (done.stdout, page.text):
        assert "FAILED" in text
        assert "first differ at position 5" in text
        assert "tok/s" not in text
        assert "PASSED" not in text


@pytest.mark.parametrize(("build", "status"), [("stock", 2), ("flashrt", 1)])
def test_a_failed_benchmark_keeps_what_came_before(compare, tiny_model, gpu, write_program, build, status):
    write_program(gpu.root / build / "llama-batched-bench", "sys.exit('error: <i>planted</i>')")
    done, report, page = compare("-m", tiny_model("llama"))
    assert (done.returncode, report["passed"], len(report["rows"])) == (status, False, 5)
    assert all(text in page.text for text in ("INCOMPLETE", "<i>planted</i>", "320 of 320", "2.50x"))
    assert "PASSED" not in done.stdout + page.text


@pytest.mark.parametrize("arguments", ["r.json", "absent/r.html", "r.html --json ./r.html"])
@pytest.mark.usefixtures("empty_cache")
def test_a_bad_name_for_the_report_is_refused_at_once(run, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    done = run("ggml-flashrt", "compare", "--report", *arguments.split())
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(("free_gb", "name"), [(80, "flint"), (24, "qwen3moe"), (12, "llama"), (0, "flint-tiny")])
def test_the_preset_fits_the_gpu(monkeypatch, free_gb, name):
    roomy = preset_model.shutil.disk_usage("/")._replace(free=10**12)
    monkeypatch.setattr(preset_model.shutil, "disk_usage", lambda _path: roomy)
    assert preset_model.fitting_preset(free_gb * 10**9) == name
