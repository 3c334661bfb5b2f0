"""Which of a language model's products FP8 can take, and which of those stay in 16 bits.

The choice rests on built-in text and on that text's own scales, so it is the same whatever a user calibrates on.
Texts rank the products alike, but the size of the error varies twofold between them, and a cut by it would swing.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from ggml_flashrt.calibration.emulation import Emulator
from ggml_flashrt.calibration.fidelity import TARGET_COSINE, cosines
from ggml_flashrt.calibration.forward import STEP, Runner, Tokens
from ggml_flashrt.calibration.measure import Product
from ggml_flashrt.calibration.samples import spread, stratified_samples
from ggml_flashrt.calibration.scales import BLOCK_WEIGHT
from ggml_flashrt.calibration.selection import Unit, choose_kept, window_takes
from ggml_flashrt.text import mixed_text

TRIAL_TEXTS = 8  # of one step each; a few positions make most of the mean, so less text misleads
RANKING_TEXTS = 4
MOST_LOGITS = 4096  # of a position, evenly spaced, which tell as much as all do


def covered_units(products: Mapping[str, Product]) -> list[Unit]:
    """A router and a shared expert run in the window of the routed experts, which has no FP8."""
    places = {name: found for name in products if (found := BLOCK_WEIGHT.fullmatch(name))}
    total = sum(products[name].work for name in places)
    return [
        Unit(int(place[1]), place[2], (name,), products[name].work / total)
        for name, place in places.items()
        if products[name].dense and window_takes(products[name].weight)
        if "ffn_gate_inp" not in name and "_shexp" not in name
    ]


def trial_texts(runner: Runner, samples: Sequence[Tokens]) -> list[Tokens]:
    """A model with no tokenizer has only its samples."""
    texts = stratified_samples([mixed_text()], TRIAL_TEXTS, STEP) if runner.loaded.has_tokenizer else samples
    return runner.tokenize(spread(texts, min(len(texts), TRIAL_TEXTS)), STEP)


def choose_on_texts(
    emulator: Emulator, units: Sequence[Unit], texts: Sequence[Tokens], keep: float | None
) -> list[str]:
    short = texts[:RANKING_TEXTS]

    @cache
    def reference() -> np.ndarray:
        return emulator.logits(texts, most=MOST_LOGITS)

    def error(in_fp8: Sequence[str]) -> float:
        logits = emulator.logits(short, in_fp8, MOST_LOGITS)
        return float(np.square(logits - reference()[: len(logits)]).mean())

    def cosine(in_fp8: Sequence[str]) -> float:
        return float(cosines(reference(), emulator.logits(texts, in_fp8, MOST_LOGITS)).mean())

    return choose_kept(units, error, cosine, TARGET_COSINE, keep)
