"""A sequence's logits from the batched windows depend on nothing else in the batch."""

import pytest

from kit.cases import CACHES, PLAIN
from kit.judges import all_fired, same_bits
from kit.trials import Trial, across, prompt

pytestmark = pytest.mark.gpu

CASES = {"flint": PLAIN["flint"], "llama": PLAIN["llama"], "q8_0-kv": CACHES["q8_0-kv"]}
SIZES = (2, 3, 9, 17, 33, 128)
STEPS = 3  # direct, captured and replayed
WATCHED_TEXT = 10_000


def company(case, size, watched, neighbour_prompt, seed):
    """The watched sequence always has the same text, and reads its prompt alone."""
    others = [sequence for sequence in range(size) if sequence != watched]
    prompts = [prompt(20, watched, keep=False), prompt(neighbour_prompt, others[0], keep=False)]
    texts = {sequence: seed + sequence for sequence in others} | {watched: WATCHED_TEXT}
    return Trial(f"sequence {watched} of {size}", case, prompts + [across(range(size))] * STEPS, texts)


@pytest.mark.parametrize("family", CASES)
def test_a_sequence_has_the_same_bits_in_any_batch_and_run(runner, verdict, due, family):
    case = CASES[family]
    # A neighbour's prompt of 300 tokens gives the whole batch's attention a second split of the cache.
    places = [(size, *place) for size in SIZES for place in ((0, 5, 0), (size - 1, 300, 1000))]
    trials = [company(case, *place) for place in places]
    outcomes = runner.flashrt(trials + trials[1::2])
    first = None
    for (size, watched, *_), trial, ours in zip(places, trials, outcomes, strict=False):
        if verdict.finished(trial.name, ours):
            rows = ours.rows[watched::size]
            first = rows if first is None else first
            verdict.add(trial.name, same_bits(first, rows))
            verdict.add(trial.name, all_fired(ours, due(case, "b_", attention=True)))
    for trial, once, again in zip(trials[1::2], outcomes[1::2], outcomes[len(trials) :], strict=False):
        if verdict.finished(f"{trial.name}, run again", once, again):
            verdict.add(f"{trial.name}, run again", same_bits(once.rows, again.rows))
    verdict.conclude()
