"""Pass rates on coding tasks. Mock servers give the answers, since random weights solve nothing."""

import json
import time
from pathlib import Path

import pytest

from ggml_flashrt.checks.quality.tasks.answers import Asking
from ggml_flashrt.checks.quality.tasks.execution import PASS, Limits, run_program
from ggml_flashrt.checks.quality.tasks.file import Task, read_tasks
from ggml_flashrt.checks.quality.tasks.scores import sign_test
from ggml_flashrt.errors import UserError

LIMITS = Limits(seconds=20, memory_mib=256)
TASKS = [
    {
        "task_id": f"times/{factor}",
        "prompt": f'def times(x):\n    """x \N{MULTIPLICATION SIGN} {factor}"""\n',
        "test": f"def check(f):\n    assert f(3) == {3 * factor}, 'wrong product'\n",
        "entry_point": "times",
        "canonical_solution": f"    return x * {factor}\n",
    }
    for factor in range(1, 9)
]


def lines(tasks):
    return "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in tasks)


@pytest.fixture
def judge(run, tiny_model, tmp_path):
    def run_judge(*words, tasks=TASKS):
        (tmp_path / "tasks.jsonl").write_text(lines(tasks), encoding="utf-8")
        files = (tmp_path / "tasks.jsonl", "-m", tiny_model("qwen3moe"), "--json", tmp_path / "out.json")
        return run("quality.py", "tasks", *files, *words)

    return run_judge


@pytest.fixture
def mock(faulty, tmp_path, mock_server):
    """A function that makes one build's server a mock, which solves the tasks of the given numbers."""

    def install(build, solved, form="{body}", **plan):
        bodies = [task["canonical_solution"] if n in solved else "    return 0\n" for n, task in enumerate(TASKS)]
        answers = {task["prompt"]: form.format(body=body, **task) for task, body in zip(TASKS, bodies, strict=True)}
        (tmp_path / f"{build}.json").write_text(json.dumps({"answers": answers, **plan}))
        mock_server(faulty.root / build, tmp_path / f"{build}.json")

    return install


def test_a_candidate_that_loses_as_much_as_it_gains_passes(judge, mock, tmp_path):
    mock("stock", range(7))
    mock("flashrt", range(1, 8))
    done = judge("--run-code", "--clients", 3)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Lost 'times/1': 'AssertionError: wrong product'" in done.stdout
    assert "6 equal answers, 1 lost, 1 gained, p = 0.75" in done.stdout
    scores = json.loads((tmp_path / "out.json").read_text())["scores"]
    assert (scores["baseline_passes"], scores["candidate_passes"], scores["gained"]) == (7, 7, ["times/8"])
    asked = [json.loads(line) for line in (tmp_path / "flashrt.requests").read_text().splitlines()]
    assert [(body["temperature"], body["cache_prompt"]) for body in asked] == [(0, False)] * 8


def test_a_candidate_that_loses_most_tasks_fails(judge, mock):
    chat = "Here it is:\n```python\n{prompt}{body}```\nUse it so:\n```\ntimes(\n```"
    mock("stock", range(8), chat)
    mock("flashrt", [0], chat)
    done = judge("--run-code", "--chat")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "100.0%" in done.stdout and "12.5%" in done.stdout
    assert "7 lost, 0 gained, p = 0.0078: systematically worse" in done.stdout


@pytest.mark.parametrize(("broken", "status"), [("stock", 2), ("flashrt", 1)])
def test_a_server_error_names_the_task(judge, mock, broken, status):
    for build in ("stock", "flashrt"):
        mock(build, range(8), fault="error" if build == broken else None, at=2)
    done = judge("--run-code")
    assert done.returncode == status and "tasks.jsonl, line 3: " in done.stderr.splitlines()[-1]


def test_a_crash_at_shutdown_fails(judge, mock):
    mock("stock", range(8))
    mock("flashrt", range(8), fault="teardown")
    done = judge("--run-code")
    assert done.returncode == 1 and "the server ended badly" in done.stderr


def test_a_model_that_solves_nothing_on_the_real_servers_gets_no_verdict(judge, tmp_path):
    done = judge("--run-code", "-n", 4, "--set", "GGML_FLASHRT_NO_BATCHED=1", "--", "-t", 1)
    assert done.returncode == 2 and "the baseline passed 0 tasks" in done.stderr
    assert "8 equal answers" in done.stdout and "not shown to be worse" not in done.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["passed"] is False and all(pair["baseline"]["answer"] for pair in report["scores"]["pairs"])


def test_no_code_runs_without_the_flag_and_a_test_that_cannot_fail_is_refused(judge, tmp_path, empty_cache):
    tasks = [{"prompt": "pass", "test": f"open({str(tmp_path / 'ran')!r}, 'w')"}] * 7
    done = judge(tasks=tasks)
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, False) and "--run-code" in done.stderr
    done = judge("--run-code", tasks=tasks)
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, True)
    assert "line 1: the test passes with no answer" in done.stderr
    assert not list(empty_cache.glob("*"))


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("x = 1", PASS),
        ("x = 1\nif __name__ == '__main__':\n    x = 2", PASS),
        ("import os; x = len(os.listdir()) + 1 + ('PLANTED' in os.environ)", PASS),
        ("x = 2", "AssertionError"),
        ("x = (", "SyntaxError: '(' was never closed"),
        ("raise SystemExit", "ended early with status 0"),
        ("x = int(input())", "EOFError: EOF when reading a line"),
        ("x = 1; big = bytes(300 << 20)", "MemoryError"),
        ("x = 1; open('big', 'wb').write(bytes(17 << 20))", "OSError: [Errno 27] File too large"),
    ],
)
def test_outcomes(monkeypatch, program, outcome):
    monkeypatch.setenv("PLANTED", "1")
    assert run_program(program, "if __name__ == '__main__':\n    assert x == 1", LIMITS) == outcome


def test_an_endless_program_is_ended_with_what_it_started(tmp_path):
    program = (
        "import subprocess, time\n"
        f"print(subprocess.Popen(['sleep', '60']).pid, file=open({str(tmp_path / 'pid')!r}, 'w'), flush=True)\n"
        "time.sleep(60)"
    )
    assert run_program(program, "pass", Limits(2, 256)) == "ran for more than 2 s"
    command_line, deadline = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/cmdline"), time.monotonic() + 10
    with pytest.raises((FileNotFoundError, ProcessLookupError, IndexError)):  # gone, or dead and not yet collected
        while command_line.read_bytes()[0] and time.monotonic() < deadline:
            time.sleep(0.01)


@pytest.mark.parametrize(
    "reply",
    [
        "x = 1\n",
        "Sure:\n```python\nx = 1\n```\nDone.",
        "Cut short:\n```\nx = 1\n",
        "1. Like so:\n   ```py\n   x = 1\n   ```",
    ],
)
def test_a_chat_replys_first_code_block_is_the_program(reply):
    task = Task("a", "here", "Set x.", "", None)
    assert Asking(Path(), (), True, 1, 1).program(task, reply) == "x = 1\n"


@pytest.mark.parametrize(("lost", "gained", "p_value"), [(0, 0, 1), (7, 0, 1 / 128), (9, 1, 11 / 1024), (1, 1, 0.75)])
def test_sign_test(lost, gained, p_value):
    assert sign_test(lost, gained) == p_value


def test_a_file_as_windows_saves_it_gives_the_same_tasks(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text(lines(TASKS), encoding="utf-8")
    clean = read_tasks(path, 7)
    path.write_text(lines(TASKS) + " \n", encoding="utf-8-sig", newline="\r\n")
    assert read_tasks(path, 7) == clean and clean[1].prompt == TASKS[1]["prompt"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "has 1 tasks, too few"),
        ('{"prompt": "a",', "line 2: Expecting property name"),
        ("[1]", "line 2: it is not one JSON object"),
        ('{"prompt": "a", "tests": "b"}', "no text under the key 'test'"),
        ('{"prompt": "a", "test": "b", "test": "c"}', "the key 'test' appears twice"),
        ('{"prompt": "a", "test": "b", "task_id": "times/1"}', "the task_id 'times/1' appears twice"),
        ('{"prompt": "a", "test": "assert ("}', "its test is not Python"),
        ('{"prompt": "a", "test": "b", "entry_point": "f()"}', "not the name of a function"),
        ('{"prompt": "a", "test": "b", "stop": "c"}', "stop is not a list"),
    ],
)
def test_a_bad_file_gets_its_place_and_cause(tmp_path, line, cause):
    (tmp_path / "tasks.jsonl").write_text(lines(TASKS[:1]) + line, encoding="utf-8")
    with pytest.raises(UserError, match=cause):
        read_tasks(tmp_path / "tasks.jsonl", 2)
