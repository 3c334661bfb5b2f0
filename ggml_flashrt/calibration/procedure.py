"""A whole calibration: the scales, the products to keep in 16 bits, and the logits on held-out text."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from ggml_flashrt.calibration import fidelity
from ggml_flashrt.calibration.emulation import Emulator, WindowEmulator
from ggml_flashrt.calibration.forward import THREADS, Runner, Tokens, open_runner, progress
from ggml_flashrt.calibration.measure import fingerprint, watch_products, weight_amax
from ggml_flashrt.calibration.samples import Sample
from ggml_flashrt.calibration.scales import Calibration, Key, reduce_maxima, scale_of
from ggml_flashrt.calibration.selection import choose_kept, covered_shares
from ggml_flashrt.calibration.spec import format_spread
from ggml_flashrt.console import notice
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
        percentile = 100 if key.percentile is None else key.percentile
        if verbose:
            notice(format_spread({name: product.maxima for name, product in products.items()}, percentile))
        inputs = {name: scale_of(reduce_maxima(product.maxima, percentile)) for name, product in products.items()}
        tensors = [product.weight for product in products.values()]
        with ThreadPoolExecutor(THREADS) as pool:
            maxima = pool.map(partial(weight_amax, runner.probe), tensors)
            weights = dict(zip(products, map(scale_of, maxima), strict=True))
        fingerprints = {tensor.name: fingerprint(runner.probe, tensor) for tensor in tensors}

        shares = covered_shares(products)
        scales = {name: (inputs[name], weights[name]) for name in shares}
        emulator = (
            WindowEmulator(builds, runner, scales, fingerprints, log)
            if builds.on_hopper
            else Emulator(builds, runner, scales)
        )
        kept = choose_kept(emulator, shares, seen)
        in_fp8 = [name for name in shares if name not in kept]
        emulator.saturated.clear()
        figures = _compare(emulator, original, unseen, in_fp8)

    not_covered = [name for name in products if name not in shares]
    share = sum(shares[name] for name in in_fp8)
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

    for tokens in progress(texts, "Comparing logits"):
        with ExitStack() as stack:
            runs = [emulator.steps(tokens, in_fp8), emulator.steps(tokens)]
            runs += [original.steps(tokens)] if original else []
            for fp8, plain, *references in zip(*map(stack.enter_context, runs), strict=True):
                figures[fidelity.FP8_TO_MODEL].append(measure(plain, fp8))
                for reference in references:
                    figures[fidelity.FP8_TO_REFERENCE].append(measure(reference, fp8))
                    figures[fidelity.MODEL_TO_REFERENCE].append(measure(reference, plain))
    return {comparison: fidelity.summarize(steps) for comparison, steps in figures.items()}
