"""A whole calibration: the scales, the products to keep in 16 bits, and the logits on held-out text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from ggml_flashrt.calibration import fidelity
from ggml_flashrt.calibration.emulation import Emulator, WindowEmulator
from ggml_flashrt.calibration.forward import THREADS, Runner, Tokens, open_runner, progress, step_count
from ggml_flashrt.calibration.measure import find_scales, watch_products
from ggml_flashrt.calibration.samples import Sample
from ggml_flashrt.calibration.scales import Calibration, Key, scale_of
from ggml_flashrt.calibration.selection import fp8_share
from ggml_flashrt.calibration.text_choice import choose_on_texts, covered_units, trial_texts
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.binding import captured_log, load_binding
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.models.inspect import Model

ROWS_A_PIECE = 4  # of logits, for a thread to compare


def calibrate_anew(
    request: BuildRequest | None,
    model: Model,
    reference: Model | None,
    key: Key,
    samples: Sequence[Sample],
    held_out: Sequence[Sample],
    verbose: bool,
    keep: float | None,
) -> Calibration:
    builds = ensure_builds(request)
    with ExitStack() as stack:
        log = stack.enter_context(captured_log(load_binding(builds.flashrt)))
        runner = stack.enter_context(open_runner(builds, model))
        sixteen_bits = stack.enter_context(open_runner(builds, reference)) if reference else None
        original = Emulator(builds, sixteen_bits, {}) if sixteen_bits else None
        seen = runner.tokenize(samples, key.sequence_length)
        unseen = _unseen(runner, held_out, seen, key.sequence_length)
        for each in filter(None, (runner, sixteen_bits)):
            each.require_varied_logits(seen[0])

        products = watch_products(runner, model, seen)
        inputs, weights, fingerprints = find_scales(runner.probe, products, key.percentile, verbose)

        def emulator_with(input_scales: Mapping[str, float]) -> Emulator:
            scales = {name: (scale, weights[name]) for name, scale in input_scales.items()}
            if builds.on_hopper:
                return WindowEmulator(builds, runner, scales, fingerprints, log)
            return Emulator(builds, runner, scales)

        units, texts = covered_units(products), trial_texts(runner, seen)
        watched = watch_products(runner, model, texts, "built-in text")
        own_scales = {name: scale_of(max(watched[name].maxima)) for unit in units for name in unit.names}
        kept = choose_on_texts(emulator_with(own_scales), units, texts, keep)
        emulator = emulator_with(inputs)
        figures = _compare(emulator, original, unseen, [name for name in own_scales if name not in kept])

    not_covered = [name for name in products if name not in own_scales]
    share = fp8_share(units, kept)
    return Calibration(key, inputs, weights, fingerprints, kept, not_covered, share, dict(emulator.saturated), figures)


def _unseen(runner: Runner, held_out: Sequence[Sample], seen: Sequence[Tokens], length: int) -> list[Tokens]:
    """The held-out texts, without those that are a sample or the start of one."""
    texts = runner.tokenize(held_out, length, "held-out sample")
    unseen = [tokens for tokens in texts if all(sample[: len(tokens)] != tokens for sample in seen)]
    if not unseen:
        raise UserError("every held-out text has the tokens of a sample; hold out other text, or use longer samples.")
    return unseen


def _compare(
    emulator: Emulator, original: Emulator | None, texts: Sequence[Tokens], in_fp8: Sequence[str]
) -> dict[str, fidelity.Fidelity]:
    """The runs go step by step together, because all the logits of a long text would fill the memory."""
    figures = defaultdict(list)

    def measure(*logits: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(THREADS) as pool:
            pieces = (np.split(rows, range(ROWS_A_PIECE, len(rows), ROWS_A_PIECE)) for rows in logits)
            return np.concatenate(list(pool.map(fidelity.position_figures, *pieces)), axis=1)

    with ExitStack() as stack:
        runs = [emulator.steps(texts), *([original.steps(texts)] if original else []), emulator.steps(texts, in_fp8)]
        count = progress(range(step_count(texts)), "Comparing logits")
        for plain, *references, fp8, _ in zip(*map(stack.enter_context, runs), count, strict=True):
            figures[fidelity.FP8_TO_MODEL].append(measure(plain, fp8))
            for reference in references:
                figures[fidelity.FP8_TO_REFERENCE].append(measure(reference, fp8))
                figures[fidelity.MODEL_TO_REFERENCE].append(measure(reference, plain))
    return {comparison: fidelity.summarize(steps) for comparison, steps in figures.items()}
