"""How `policy compare` judges a change, on made-up legs."""

import numpy as np
import pytest

from ggml_flashrt.host.rig import Rig
from ggml_flashrt.policy.compare import Change, compare_policy
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.timing import Schedule
from ggml_flashrt.policy.trials import Outcome, Trial

ACTIONS = np.linspace(-1, 1, 70, dtype="f").reshape(1, 10, 7)
ROWS = {"rows": 3}


def outcome(milliseconds=10, fired=ROWS, actions=ACTIONS):
    return Outcome(actions.copy(), actions, [milliseconds, 0, 1000], fired)


@pytest.fixture
def compared(host, tiny_policy, monkeypatch):
    """A function that gives the comparison, and what each process ran."""

    def compare(change, *outcomes):
        ran = []

        def run(trial, rig, build, _schedule):
            ran.append((build.name, trial.fold, dict(rig.settings)))
            return outcomes[len(ran) - 1]

        monkeypatch.setattr(Trial, "run", run)
        return compare_policy(Rig(host), Trial(open_policy_file(tiny_policy()), 1), Schedule(), False, change), ran

    return compare


def test_the_fallback_runs_between_the_candidates_and_lacks_the_change(compared):
    plain, stock, changed = ("flashrt", False, {}), ("stock", False, {}), ("flashrt", True, {"A": "1"})
    assert compared(Change(), *[outcome()] * 3)[1] == [plain, stock, plain]
    assert compared(Change(True, None, {"A": "1"}), *[outcome()] * 4)[1] == [changed, plain, changed, stock]


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ((10, 20, 11), "2.00x and 1.82x as fast as stock ggml: a gain"),
        ((10, 12, 11.5), "no difference"),
        ((10, 11, 12), "no difference"),
        ((12, 10, 12.5), "a loss"),
    ],
)
def test_a_difference_must_exceed_that_between_the_candidates_runs(compared, times, verdict):
    assert verdict in compared(Change(), *map(outcome, times))[0].verdict()


@pytest.mark.parametrize(
    ("second", "on_gpu", "in_fp8", "problems"),
    [
        (outcome(), True, False, []),
        (outcome(fired={}), False, False, []),
        (outcome(fired={}), True, False, ["no window fired in FlashRT, again"]),
        (outcome(fired={"f_qkv": 1}), True, True, ["no FP8 window fired in FlashRT"]),
        (
            outcome(actions=np.nextafter(ACTIONS, 2)),
            False,
            False,
            ["the candidate's two processes gave different actions"],
        ),
    ],
)
def test_windows_must_fire_and_the_bits_repeat(compared, second, on_gpu, in_fp8, problems):
    assert list(compared(Change(), outcome(), outcome(), second)[0].problems(on_gpu, in_fp8)) == problems
