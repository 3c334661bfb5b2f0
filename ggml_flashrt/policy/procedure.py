"""A policy's whole calibration: the scales, the products to keep in 16 bits, and the actions on held-out frames."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite, prod

import numpy as np

from ggml_flashrt.calibration.fidelity import FP8_TO_MODEL, Fidelity
from ggml_flashrt.calibration.forward import progress
from ggml_flashrt.calibration.measure import Product, find_scales
from ggml_flashrt.calibration.samples import spread
from ggml_flashrt.calibration.scales import Calibration, Key
from ggml_flashrt.calibration.selection import SAFE_COSINE, Unit, choose_kept, fp8_share, window_takes
from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.file import PolicyFile
from ggml_flashrt.policy.inputs import Inputs
from ggml_flashrt.policy.judge import cosines
from ggml_flashrt.policy.library import Form
from ggml_flashrt.policy.observations import fixed_noise
from ggml_flashrt.policy.precision import Precision

LAYER_WEIGHT = re.compile(r"(prefix|expert)\.layers\.(\d+)\.\w+\.(\w+)_proj\.weight")  # its tower, layer and part
# The parts of a product have one input, and one window takes them together.
PRODUCTS = {"q": "qkv", "k": "qkv", "v": "qkv", "o": "out", "gate": "gate and up", "up": "gate and up", "down": "down"}
TRIAL_CASES = 4
TRIAL_SEED = 1 << 17


@dataclass(frozen=True)
class Procedure:
    file: PolicyFile
    dimensions: int  # of the robot's actions
    precision: Precision
    samples: Sequence[Inputs]
    held_out: Sequence[Inputs]

    def run(self, key: Key, verbose: bool, keep: float | None) -> Calibration:
        products = self._watch()
        inputs, weights, fingerprints = find_scales(self.precision.probe, products, key.percentile, verbose)
        # Other noise than the scales saw, so that some values saturate here as they will in use.
        cases = [
            replace(sample, noise=fixed_noise(sample.noise.shape, seed))
            for seed, sample in enumerate(spread(self.samples, TRIAL_CASES), TRIAL_SEED)
        ]
        self.precision.use(Form(folded=True))
        reference, wanted = self._actions(cases), self._actions(self.held_out)

        def in_fp8(names: Sequence[str], given: Sequence[Inputs]) -> np.ndarray:
            self.precision.use_fp8({name: (inputs[name], weights[name]) for name in names}, fingerprints)
            return self._actions(given)

        def error(names: Sequence[str]) -> float:
            return float(np.square(in_fp8(names, cases[:1]) - reference[:1]).mean())

        def cosine(names: Sequence[str]) -> float:
            return min(self._cosines(in_fp8(names, cases), reference))

        units = covered_units(products)
        covered = [name for unit in units for name in unit.names]
        kept = choose_kept(units, error, cosine, SAFE_COSINE, keep)  # a few chunks give only a rough cosine
        found = in_fp8([name for name in covered if name not in kept], self.held_out)
        saturated = self.precision.end_fp8()
        each, largest = self._cosines(found, wanted), float(np.abs(found - wanted)[..., : self.dimensions].max())
        figures = {
            FP8_TO_MODEL: Fidelity(prod(found.shape[:2]), float(np.mean(each)), min(each), None, largest, None, None)
        }
        not_covered, share = [name for name in products if name not in covered], fp8_share(units, kept)
        return Calibration(key, inputs, weights, fingerprints, kept, not_covered, share, saturated, figures)

    def _watch(self) -> dict[str, Product]:
        """By the name of each weight of the prefix's and the expert's layers, in the graph's order."""
        sizes, stored = self.file.sizes, {tensor.name: tensor for tensor in self.file.model.tensors}
        products: dict[str, Product] = {}
        self.precision.use(Form(folded=True, measures=True))
        for sample in progress(self.samples, "Calibrating"):
            self._actions([sample])
            prefix = len(sample.pixels) * sizes.tokens_per_view + len(sample.tokens)
            rows = {"prefix": prefix, "expert": len(sample.noise) * sizes.steps}
            for name, amax in self.precision.network.input_maxima().items():
                if not isfinite(amax):
                    raise UserError(f"the input of {name} is not finite; check the model, and prefer BF16 to F16.")
                product = products.setdefault(name, Product(stored[name], True))
                product.maxima.append(amax)
                product.work += rows[name.partition(".")[0]] * prod(product.weight.shape)
        return products

    def _actions(self, given: Sequence[Inputs]) -> np.ndarray:
        actions = np.stack([self.precision.network.infer(it.pixels, it.tokens, it.noise) for it in given])
        if not np.isfinite(actions).all():
            raise UserError("the model gave actions that are not finite; check its file, and prefer BF16 to F16.")
        return actions

    def _cosines(self, actions: np.ndarray, reference: np.ndarray) -> list[float]:
        return cosines(actions, reference)[: self.dimensions]


def place_of(weight: str) -> tuple[int, str]:
    """Its layer, and the role of its product."""
    ((tower, layer, part),) = LAYER_WEIGHT.findall(weight)
    return int(layer), f"{tower} {PRODUCTS[part]}"


def covered_units(products: Mapping[str, Product]) -> list[Unit]:
    """Up to four in each layer."""
    groups = defaultdict(list)
    for name in products:
        groups[place_of(name)].append(name)
    total = sum(product.work for product in products.values())
    return [
        Unit(layer, role, tuple(names), sum(products[name].work for name in names) / total)
        for (layer, role), names in groups.items()
        if all(window_takes(products[name].weight) for name in names)
    ]
