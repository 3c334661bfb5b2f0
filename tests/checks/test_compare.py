import base64
import json
import shutil
import socket
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from ggml_flashrt.bench.plot import can_plot
from ggml_flashrt.bench.runner import Row, Speed
from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.cache import CACHE_VARIABLE
from ggml_flashrt.checks import preset_model
from ggml_flashrt.cli.compare import compare as compare_command
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize
from ggml_flashrt.results.comparison import describe_gain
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
    verdict = done.stdout.partition("\nVerdict\n")[2]
    for text in ("right: all 1,184 positions", "took 100% of the weight bytes", "2.50x, from 100.0 to 250.0 tok/s"):
        assert text in verdict and text in page.text
    assert "no gain" not in verdict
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
        assert "WRONG" in text
        assert "first differ at position 5" in text
        assert "tok/s" not in text
        assert "PASSED" not in text


def test_a_cut_preset_that_gains_nothing_passes_and_says_so(compare, gpu, write_program, monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    write_program(gpu.flashrt / "llama-batched-bench", (gpu.stock / "llama-batched-bench").read_text())
    words = "--preset qwen35-27b-q4km-tiny --layers 2 --summary -ctk q8_0 -ctv q8_0"
    done, report, _ = compare(*words.split(), "--set", "GGML_CUDA_FLASHRT_DISABLE=1")
    assert (done.returncode, report["passed"], report["layers"], report["weight_share"]) == (0, True, 2, 0)
    assert all(text in done.stdout for text in ("right: all", "took 0%", "no gain: 1.00x", "brings no gain"))
    assert report["commands"][0][-4:] == ["-ctk", "q8_0", "-ctv", "q8_0"]
    assert [len(row["stock"]["runs"]) for row in report["rows"]] == [2] * 4


@pytest.mark.usefixtures("gpu")
def test_one_token_is_compared_and_timed_at_a_depth_with_a_cache_type(compare, tiny_model):
    done, report, page = compare("-m", tiny_model("llama"), "--depth", 600, "-ctk", "q4_0", "-ctv", "bf16")
    assert done.returncode == 0
    assert [case["case"]["depth"] for case in report["cases"]] == [600, 600, 0, 0]
    assert " -d 600 " in (command := " ".join(report["commands"][0])) and command.endswith("-ctk q4_0 -ctv bf16")
    assert all("q4_0 and bf16 cache, depth 600" in text for text in (done.stdout, page.text))


def test_stock_is_timed_on_the_other_file(compare, gpu, write_program, tmp_path):
    model = tmp_path / "new.gguf"
    synthesize(replace(PRESETS["llama-tiny"], layers=1, width=64, ffn_width=64), model)
    other = shutil.copy(model, tmp_path / "today.gguf")
    speed = "(50 if 'today' in sys.argv[2] else 200)"
    for build in (gpu.stock, gpu.flashrt):
        row = f"{{'pl': count, 'speed_tg': {speed}, 'speed_pp': {speed}}}"
        write_program(build / "llama-batched-bench", f"for count in (1, 1, 8): print(json.dumps({row}))")
    done, report, page = compare("-m", model, "--against", other, "--summary")
    assert (done.returncode, {row["speedup"] for row in report["rows"]}) == (0, {4})
    assert all("stock was timed on today.gguf" in text for text in (done.stdout, page.text))
    assert "against stock on today.gguf" in read_speeds(tmp_path / "report").subject


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-m a.gguf --layers 4", "without -m"),
        ("--against b.gguf", "give -m"),
        ("--preset llama-tiny --against b.gguf", "cannot read b.gguf"),
        ("--preset nemotron-30b --layers 2", "3 kinds of layer"),
        ("-ctk q3", "q8_0"),
        ("--summary --depth 9", "fixed depth"),
    ],
)
@pytest.mark.usefixtures("empty_cache")
def test_options_that_do_not_fit_are_refused_before_the_build(words, cause):
    done = CliRunner().invoke(compare_command, words.split())
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("stock", "flashrt", "said"),
    [([99, 101], [119, 121], "1.20x"), ([99, 101], [97, 99], "no gain"), ([99, 101], [80, 82], "slower"),
     ([80, 120], [110, 130], "no sure gain")],
)  # fmt: skip
def test_only_a_clear_gain_is_called_one(stock, flashrt, said):
    theirs, ours = Speed.of(stock), Speed.of(flashrt)
    assert describe_gain(Row(Point("", "", 0, 1, 1, 0), theirs, ours, ours.median / theirs.median, None)).startswith(
        said
    )


@pytest.mark.parametrize(("build", "status"), [("stock", 2), ("flashrt", 1)])
def test_a_failed_benchmark_keeps_what_came_before(compare, tiny_model, gpu, write_program, build, status):
    write_program(gpu.root / build / "llama-batched-bench", "sys.exit('error: <i>planted</i>')")
    done, report, page = compare("-m", tiny_model("llama"))
    assert (done.returncode, report["passed"], len(report["rows"])) == (status, False, 5)
    assert all(text in page.text for text in ("INCOMPLETE", "<i>planted</i>", "320 of 320", "2.50x"))
    assert "PASSED" not in done.stdout + page.text


def test_the_page_names_no_folder_user_or_host(compare, tiny_model, gpu, write_program, tmp_path):
    folder, machine = tmp_path / "Acme merger" / "weights", socket.gethostname()
    folder.mkdir(parents=True)
    model = shutil.copy(tiny_model("llama"), folder / "maria-tuned.gguf")
    message = f"error: {folder}/gone.bin and /srv/payroll/x.so failed for maria on {machine}"
    write_program(gpu.flashrt / "llama-batched-bench", f"sys.exit({message!r})")
    done, _, _ = compare("-m", model, "--set", "HF_TOKEN=hf_abc", LOGNAME="maria", LLAMA_CACHE="/srv/payroll/absent")
    page = (tmp_path / "report.html").read_text()
    private = ("Acme", "merger", "payroll", "maria", machine, "hf_abc")
    assert [word for word in private if word not in done.stdout + done.stderr] == []
    assert [word for word in (*private, tmp_path.name) if word in Page(tmp_path / "report.html").text] == []
    assert all(text in page for text in ("-tuned.gguf", "gone.bin and x.so failed", "LLAMA_CACHE=absent", "2.50x"))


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
