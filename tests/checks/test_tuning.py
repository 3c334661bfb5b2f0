"""What the self-check makes of timings. The GPU here is made up, and so are its drift and its noise."""

import numpy as np
import pytest

from ggml_flashrt.doctor.selfcheck.tuning import ALL, OVERLAP, STEPS, Lap, OutOfTime, tune

# What each part of a step takes with its window, where stock takes 1.
HEALTHY = {"qkv": 0.6, "attn": 0.9, "moeffn": 0.4, "oproj": 0.98, "lmhead": 1.0}
SEEDS = range(50)


def gpu(seed, parts=lambda _step: HEALTHY, overlap=0.95, noise=0.03):
    """Each race has a clock speed, each context a bias of half a percent, and one round in ten is interrupted."""
    random = np.random.default_rng(seed)

    def lap(step, off, clock):
        on = {name: cost for name, cost in parts(step).items() if not {name, ALL} & set(off)}
        seconds = sum(on.values()) * (1 if OVERLAP in off else overlap) + len(parts(step)) - len(on)
        rounds = random.lognormal(0, noise, step.rounds) * np.where(random.random(step.rounds) < 0.1, 3, 1)
        return Lap(list(seconds * clock * random.normal(1, 0.005) * rounds), set(on))

    def race(step, lists):
        clock = random.normal(1, 0.03)
        return [lap(step, off, clock) for off in lists]

    return race


def turned_off(race):
    return {timed.span: list(timed.off) for timed in tune(race, STEPS, [*HEALTHY, "unused"]) if timed.off}


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
def test_noise_takes_no_gain_away(noise):
    lost = {name for seed in SEEDS for off in turned_off(gpu(seed, noise=noise)).values() for name in off}
    assert lost <= {"lmhead", "oproj"}  # which gain nothing


def test_a_slow_window_is_off_for_its_ranges_alone():
    def parts(step):
        return HEALTHY | {"moeffn": 3} if 8 < step.tokens <= 128 else HEALTHY

    for seed in SEEDS:
        assert turned_off(gpu(seed, parts, noise=0.01)) == {"9-32": ["moeffn"], "33-128": ["moeffn"]}, seed


def test_a_burst_of_other_work_hides_no_slow_window():
    def race(step, lists):
        laps = [Lap([1 if {"moeffn", ALL} & set(off) else 2] * step.rounds, {"moeffn"}) for off in lists]
        if len(lists) == 1 and lists[0]:
            laps[0].seconds[1:] = [5] * (step.rounds - 1)
        return laps

    assert turned_off(race) == {step.span: ["moeffn"] for step in STEPS}


def test_the_record_has_the_loss_and_what_is_left_of_the_gain():
    def race(step, lists):
        costs = {(): 3, ("qkv",): 2, ("qkv", ALL): 5}
        return [Lap([costs.get(tuple(off), 4)] * step.rounds, {"qkv", "attn"}) for off in lists]

    (timed,) = tune(race, STEPS[:1], ["qkv", "attn"])
    assert (timed.span, timed.off, timed.speedup) == ("1-1", {"qkv": 0.5}, 2.5)


def test_overlap_that_loses_is_off_and_the_windows_stay():
    assert turned_off(gpu(0, overlap=1.3, noise=0.01)) == {step.span: [OVERLAP] for step in STEPS}


def test_small_losses_that_add_up_turn_all_off():
    def race(step, lists):
        return [Lap([1 if ALL in off else 1.05 - 0.01 * len(off)] * step.rounds, set(HEALTHY)) for off in lists]

    assert turned_off(race) == {step.span: [ALL] for step in STEPS}


def test_a_loss_that_shows_only_once_is_not_believed():
    duels = iter([[2, 1], [1, 1]])

    def race(step, lists):
        costs = next(duels) if len(lists) == 2 else [{(): 2, ("qkv",): 1}.get(tuple(lists[0]), 2)]
        return [Lap([cost] * step.rounds, {"qkv"}) for cost in costs]

    assert tune(race, STEPS[:1], ["qkv"])[0].off == {}
    assert next(duels, None) is None


def test_out_of_time_the_finished_ranges_count():
    def race(step, lists):
        if step == STEPS[2]:
            raise OutOfTime
        return gpu(0)(step, lists)

    assert [timed.span for timed in tune(race, STEPS, list(HEALTHY))] == [step.span for step in STEPS[:2]]


def test_the_ranges_hold_their_steps_and_leave_no_size_out():
    sizes = []
    for step in STEPS:
        first, last = step.span.split("-")
        sizes += (span := range(int(first), int(last or 999) + 1))
        assert step.tokens in span
    assert sorted(sizes) == list(range(1, 1000))
