"""With the default windows, logits are about as close to stock's as stock's are to each other."""

import numpy as np
import pytest

from kit.cases import PLAIN
from kit.judges import all_fired, distances, within_spread
from kit.matchings import prefix
from kit.trials import Trial, prompt

pytestmark = pytest.mark.gpu

BATCHES = {2: 12, 3: 8, 9: 4, 127: 2, 128: 2, 129: 2, 600: 1}  # how many of each size
ONE_BY_ONE = 96


@pytest.mark.parametrize("families", [("flint", "granitemoe"), ("llama", "qwen3moe")], ids="+".join)
def test_logits_are_close_to_stocks(runner, verdict, due, families):
    def trials(batches):
        return {
            (family, size): Trial(f"{family} at {size}", PLAIN[family], [prompt(size)] * count)
            for family in families
            for size, count in batches.items()
        }

    batched, every = trials(BATCHES), trials({1: ONE_BY_ONE} | BATCHES)
    stock_outcomes, our_outcomes = runner.both([*every.values()], [*batched.values()])
    verdict.finished("stock", *stock_outcomes)
    verdict.conclude()
    stock = {key: outcome.rows for key, outcome in zip(every, stock_outcomes, strict=True)}
    for ((family, size), trial), ours in zip(batched.items(), our_outcomes, strict=True):
        if verdict.finished(trial.name, ours):
            # Pooled over the sizes, since up to 8 tokens stock rounds almost as it does at one.
            pairs = [(stock[family, 1], stock[family, each][:ONE_BY_ONE]) for each in BATCHES]
            spread = np.concatenate([distances(alone[: len(rows)], rows) for alone, rows in pairs])
            found = distances(stock[family, size], ours.rows)
            figures = [f"{statistic(each):.2e}" for each in (found, spread) for statistic in (np.median, np.max)]
            print("{}: median {}, worst {}; stock's own {}, {}".format(trial.name, *figures))
            verdict.add(trial.name, within_spread(found, spread))
            verdict.add(trial.name, all_fired(ours, due(trial.case, prefix(size))))
    verdict.conclude()
