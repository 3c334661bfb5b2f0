"""The ranking and the cut, on made-up errors that add up."""

from itertools import pairwise

import pytest

from ggml_flashrt.calibration.fidelity import TARGET_COSINE
from ggml_flashrt.calibration.selection import Unit, choose_kept, fp8_share

ROLES = {"q": 1, "k": 3, "up": 1, "down": 2}  # and their errors


def choose(depth, total, spoilers=(), keep=None):
    """The kept names, the share in FP8, the distance that is left, and the number of runs."""
    units = [
        Unit(block, role, (f"{block}.{role}",), 1 / depth / len(ROLES)) for block in range(depth) for role in ROLES
    ]
    errors = {unit.names[0]: total * ROLES[unit.role] / depth / sum(ROLES.values()) for unit in units}
    errors |= dict.fromkeys(spoilers, 0.05)
    runs = []

    def error(names):
        runs.append(names)
        return sum(errors[name] for name in names)

    kept = choose_kept(units, error, lambda names: 1 - error(names), TARGET_COSINE, keep)
    return kept, fp8_share(units, kept), sum(errors[name] for name in errors if name not in kept), len(runs)


def test_a_harmless_model_takes_one_run():
    assert choose(30, 0.0009) == ([], pytest.approx(1), pytest.approx(0.0009), 1)


@pytest.mark.parametrize("depth", [12, 30, 80])
def test_a_spoiler_in_any_block_is_found_in_few_runs(depth):
    for block in range(depth):
        kept, _share, _distance, runs = choose(depth, 0.0005, [f"{block}.up"])
        assert kept == [f"{block}.up"] and runs <= 30


def test_two_spoilers_of_different_roles_are_found():
    kept, share, _distance, _runs = choose(30, 0.0005, ["6.q", "19.down"])
    assert {"6.q", "19.down"} <= set(kept) and share > 0.96


def test_the_share_falls_by_little_as_the_error_grows():
    found = [choose(30, total / 1e4) for total in range(10, 60)]
    steps = [before[1] - after[1] for before, after in pairwise(found)]
    assert min(steps) >= -1e-9 and max(steps) < 0.09
    assert all(distance <= 1 - TARGET_COSINE for _kept, _share, distance, _runs in found)
    assert all(name.endswith(".k") for name in found[15][0]) and found[15][1] == pytest.approx(0.8, abs=0.01)


def test_a_given_share_is_kept_whatever_the_cosine():
    assert choose(30, 0.0001, keep=0.25)[0] == [f"{block}.k" for block in range(30)]
    assert choose(30, 0.5, keep=0)[0] == []
