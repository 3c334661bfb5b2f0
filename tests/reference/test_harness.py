"""harness/host_reference.py, on stand-ins for the host's programs and, with a GPU, on the real ones."""

import json
import subprocess
from dataclasses import replace

import pytest

from ggml_flashrt.checks.reference_runs import attention_run, due_windows, perplexity_run
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.layout import Rule
from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.synth import synthesize
from ggml_flashrt.text import mixed_text

DENSE = ("qkv", "qkrope", "attn", "oproj", "denseffn", "matmul", "lmhead")
ONLY_WITH_SWITCHES = """
import signal
if "FRT_B_HREF" in os.environ and "GGML_CUDA_DISABLE_GRAPHS" in os.environ:
    sys.stderr.write({log!r})
    sys.stderr.flush()
{ending}
"""


def href(*windows, calls=1, numbers="checked 9 worst 1.00e-07 bad 0"):
    return "".join(
        f"frt-href {window} call {call} product {numbers}\n" for call in range(1, calls + 1) for window in windows
    )


def attncheck(sequences, kernel="vec", bad=0):
    return f"frt-attncheck b_attn call 4 {kernel}-{sequences}seq checked 9 worst 1.00e-06 bad {bad}\n"


BATCHED = [f"b_{name}" for name in DENSE]
GOOD = href(*BATCHED)
GOOD_ATTENTION = href("b_attn") + attncheck(8) + attncheck(64)


@pytest.fixture
def check(host, tmp_path, monkeypatch, write_program, run, tiny_model):
    """A function that runs the check on builds which claim a GPU, and whose programs print the given logs."""
    builds = Builds(tmp_path / "builds")
    for build in (builds.stock, builds.flashrt):
        build.mkdir(parents=True)
        for file in host.flashrt.iterdir():
            (build / file.name).symlink_to(file)
    monkeypatch.setenv(PREBUILT_VARIABLE, str(builds.root))

    def run_check(*arguments, log=GOOD, attention=GOOD_ATTENTION, ending="", devices="CUDA0: X (9 MiB, 9 MiB free)"):
        write_program(builds.stock / "llama-bench", f"print({devices!r})")
        write_program(builds.flashrt / "llama-perplexity", ONLY_WITH_SWITCHES.format(log=log, ending=ending))
        write_program(builds.flashrt / "llama-batched-bench", ONLY_WITH_SWITCHES.format(log=attention, ending=""))
        return run("host_reference.py", "-m", tiny_model("llama"), *arguments)

    return run_check


def test_a_good_run_passes_and_is_recorded(check, tmp_path):
    done = check(
        "--json", tmp_path / "out.json", log="[1]" + GOOD + href("b_qkv", numbers="checked 1 worst 2.00e-07 bad 0")
    )
    assert done.returncode == 0, done.stdout + done.stderr
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert [run["name"] for run in runs][:3] == ["-ub 8", "-ub 24", "-ub 64"]
    assert [run["expected"] for run in runs] == [BATCHED] * 3 + [["b_attn"]] * 2
    assert list(runs[0]["stages"][0].values()) == ["b_qkv", "product", 2, 10, 2e-7, 0]


def test_a_file_without_nvfp4_is_checked_unless_no_window_takes_it(check, tmp_path):
    for kind, status in (("Q8_0", 0), ("F16", 1)):
        synthesize(replace(PRESETS["llama-tiny"], mix=(Rule("", kind),)), tmp_path / f"{kind}.gguf")
        done = check("-m", tmp_path / f"{kind}.gguf", "--ub", "8", "--no-attention", log=GOOD * (not status))
        assert done.returncode == status, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ({"log": href("b_oproj", numbers="checked 9 worst 1.00e-01 bad 2") + GOOD}, "b_oproj product: 2 of 18"),
        (
            {"log": GOOD + href("b_matmul_id", numbers="checked 9 worst 1.00e-03 flips 1 bad 1")},
            "b_matmul_id product: 1 of 9",
        ),
        ({"log": GOOD + href("b_matmul_id", numbers="checked 0 worst 0.00e+00 bad 0")}, "b_matmul_id product: 0 of 0"),
        ({"log": GOOD + href("b_qkv", numbers="checked 9 worst")}, "cannot read the line"),
        ({"log": href(*BATCHED[:-1])}, "b_lmhead printed no line"),
        ({"ending": "sys.exit('CUDA error: planted')"}, "ended early: CUDA error: planted"),
        ({"attention": GOOD_ATTENTION + attncheck(64, bad=1)}, "b_attn vec-64seq: 1 of 18"),
        ({"attention": href("b_attn") + attncheck(8) + attncheck(64, "stock")}, "vector kernel at 64 sequences"),
        ({"attention": attncheck(8) + attncheck(64)}, "b_attn printed no line"),
    ],
)
def test_planted_faults(check, planted, message):
    done = check("--ub", 8, **planted)
    assert done.returncode == 1
    assert message in done.stdout


@pytest.mark.parametrize(("last", "status"), [("bad 0", 0), ("bad 1", 1)])
def test_a_run_is_stopped_once_all_calls_are_in_and_no_line_is_lost(check, last, status):
    log = href(*BATCHED, calls=6) + href("b_lmhead", numbers=f"checked 1 worst 0.00e+00 {last}")
    done = check("--ub", 8, "--no-attention", log=log, ending="signal.alarm(60); signal.pause()")
    assert done.returncode == status
    assert "ended early" not in done.stdout


def test_prefill_sizes_expect_the_prefill_windows(check):
    done = check("--ub", 200, "-c", 256, log="")
    silent = [line.split()[2] for line in done.stdout.splitlines() if line.endswith("printed no line")]
    assert silent == ["p_qkv", "p_qkrope", "p_attn", "p_oproj", "p_denseffn", "p_matmul", "b_lmhead"]


def test_a_window_that_is_switched_off_is_not_expected(check):
    switches = ("--set", "GGML_FLASHRT_NO_B_QKV=1", "--set", "GGML_FLASHRT_NO_B_ATTN=1")
    assert check("--ub", 8, *switches, log=href(*BATCHED[3:]), attention="").returncode == 0


def test_a_model_that_windows_take_in_part_owes_only_those(host, tiny_model):
    (windows,), _ = due_windows(Rig(host), check_model(tiny_model("qwen35-27b")), [256], 256, attention=False)
    assert "p_denseffn" in windows and not {"p_recurrent", "p_attn"} & set(windows)
    (windows,), attends = due_windows(Rig(host), check_model(tiny_model("flint")), [8], 256, attention=True)
    assert attends and {"b_moeffn", "b_router", "b_lmhead"} <= set(windows)


def test_checking_nothing_is_no_pass(check):
    done = check("--ub", 8, "--set", "GGML_CUDA_FLASHRT_DISABLE=1", log="")
    assert done.returncode == 1
    assert "no window printed a line" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "planted", "message"),
    [
        (("--ub", 3), {}, "--ub"),
        (("--ub", 4096), {}, "use -c 4096 or more"),
        (("-f", "no such file"), {}, "cannot read no such file"),
        ((), {"devices": ""}, "without a GPU"),
        ((), {"log": "error: unable to load model\n", "ending": "sys.exit(1)"}, "could not start"),
        ((), {"log": "you need at least 4096 tokens\n"}, "too few tokens"),
    ],
)
def test_what_cannot_run_gets_one_line(check, arguments, planted, message):
    done = check(*arguments, **planted)
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]


def test_the_real_programs_accept_the_arguments(host, tiny_model, tmp_path):
    model, text = check_model(tiny_model("granitemoe")), tmp_path / "text"
    text.write_text(mixed_text()[:5000], encoding="utf-8")
    expected = [(perplexity_run(model, text, 24, 256, ()), "Final estimate")]
    expected += [(attention_run(model, [2], unified), "|   1056 |") for unified in (False, True)]
    for run, result in expected:
        done = subprocess.run([host.stock / run.program, *run.arguments], capture_output=True, text=True)
        assert result in done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("preset", [name for name in PRESETS if name.endswith("-tiny")])
def test_the_windows_agree_with_the_reference(run, tiny_model, preset):
    done = run("host_reference.py", "-m", tiny_model(preset))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "b_qkrope" in done.stdout
