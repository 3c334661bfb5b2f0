"""The suites of the identity check."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    name: str
    suite: str
    positions: int  # how many rows of logits are compared
    step: int = 1  # tokens a batch
    ubatch: int = 512
    depth: int = 0  # tokens put in the cache first, in whole ubatches and with no logits
    unified: bool = False
    code: bool = False  # read code rather than mixed text
    sequences: int = 1  # a batch's tokens go to them in turn
    rejected: int = 0  # tokens that are taken back after each batch, as a server does with a wrong draft

    @property
    def tokens(self) -> int:
        return self.depth + self.positions


def _batched(suite: str, positions: int, ubatch: int, code: bool = False) -> Case:
    return Case(f"{suite}-ub{ubatch}", suite, positions, step=ubatch, ubatch=ubatch, code=code)


_ALL = (
    Case("decode", "decode", 1024),
    Case("decode-unified", "decode", 1024, unified=True),
    Case("decode-ub4096", "decode", 4096, ubatch=4096),
    Case("decode-ub4096-unified", "decode", 4096, ubatch=4096, unified=True),
    Case("deep", "deep", 512, depth=100_000 - 512, code=True),
    Case("long", "long", 100_000, code=True),
    *(_batched("prefill", 8192, ubatch, code=True) for ubatch in (512, 2048, 3000, 4096, 8192)),
    *(_batched("small", 512, ubatch) for ubatch in (2, 4, 8, 32)),
    Case("sequences", "served", 1200, step=4, sequences=4),
    Case("drafts", "served", 640, step=4, rejected=2),
)
CASES = {case.name: case for case in _ALL}
SUITES = tuple(dict.fromkeys(case.suite for case in _ALL))

# `deep` is the shorter form of `long`, which takes a quarter of an hour on a large model.
DEFAULT_CASES = tuple(case for case in _ALL if case.suite != "long")
# The host pads the KV length to 256, so 320 positions cross one CUDA graph recapture.
QUICK_CASES = (
    replace(CASES["decode"], positions=320),
    replace(CASES["decode-unified"], positions=320),
    replace(CASES["prefill-ub512"], positions=512),
    replace(CASES["small-ub4"], positions=32),
)
COMPARE_CASES = (CASES["decode"], *QUICK_CASES[1:])


def select_cases(suites: Iterable[str], names: Iterable[str]) -> list[Case]:
    return [case for case in _ALL if case.suite in suites or case.name in names]


def resize(case: Case, positions: int | None, depth: int | None) -> Case:
    return replace(case, positions=positions or case.positions, depth=case.depth if depth is None else depth)
