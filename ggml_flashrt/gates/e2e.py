"""The end-to-end gate: a server's answers to fixed requests equal the golden's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from ggml_flashrt.checks.identity.promise import DECLINES_ON, Promise, promises, read_declines
from ggml_flashrt.checks.soundness import require_varied
from ggml_flashrt.console import notice
from ggml_flashrt.documents import write_document
from ggml_flashrt.gates.golden import Golden, describe_setup, differences, read_golden, require_same
from ggml_flashrt.gates.protocols import PROTOCOLS, Client, Completion, fixed_prompt
from ggml_flashrt.gates.serving import gate_server
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.host.matching import ONE_TOKEN
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import Server
from ggml_flashrt.host.stats import fire_counts
from ggml_flashrt.models.inspect import Model

LONG = "long"  # a golden need not have it
# Those that stock answers come first, so that they meet the same cache in both servers.
PROMPT_TOKENS = {"decode": 1, LONG: 1, "batch": 24, "prefill": 160}
EXACT = ["decode", LONG]  # no batch ever has two tokens, so stock's bits hold with every default window on
STEPS = 16
LONG_STEPS = 256 + STEPS  # the last STEPS are kept, before which the cache has grown
TOP = 5
WARM_UPS = 2


@dataclass(frozen=True)
class EndToEnd:
    rig: Rig
    model: Model
    protocol: str
    flags: list[str]
    path: Path  # of the golden
    seconds: float

    def check(self, url: str | None) -> Iterator[str]:
        """Ask the server at `url`, or else start FlashRT's, whose windows must then fire too."""
        golden = read_golden(self.path, self._setup)
        _require_varied(golden.answers, self.model)
        if LONG not in golden.answers:
            notice(f"{self.path} ends before the cache grows; --update-golden adds a longer answer if it fits.")
        if url:
            yield from self._compare(golden, self._client(url))
            return
        with self._serving(self.rig.builds.flashrt) as server:
            problems = list(self._compare(golden, self._client(server.url)))
        yield from problems + self._silent(server, golden.fired)

    def update(self) -> Iterator[str]:
        """Record stock's answers, and FlashRT's where windows reorder sums. After a problem nothing is written."""
        with self._serving(self.rig.builds.stock) as server:
            description = self._client(server.url).describe()
            names = _requests(with_long=int(description.get("context", 0)) > PROMPT_TOKENS[LONG] + LONG_STEPS)
            from_stock = [name for name in names if name in EXACT or not self.rig.builds.devices]
            stock = _ask(self._client(server.url), from_stock)
        _require_varied(stock, self.model)
        with self._serving(self.rig.builds.flashrt) as server:
            answers = _ask(self._client(server.url), names)
        unlike_stock = differences(stock, {name: answers[name] for name in stock})
        if problems := [*unlike_stock, *self._silent(server, ())]:
            yield from problems
            return
        fired = list(fire_counts(server.log))
        write_document(self.path, "golden", Golden(answers, from_stock, fired, description, self._setup))
        notice(f"Wrote {self.path}")

    @cached_property
    def _setup(self) -> dict[str, str]:
        return describe_setup(self.rig, self.model, self.flags)

    @cached_property
    def _promise(self) -> Promise:
        return promises(self.rig, self.model.files[0], [ONE_TOKEN], {}, cache_of(self.flags))[0]

    def _client(self, url: str) -> Client:
        return PROTOCOLS[self.protocol](url, self.seconds)

    def _compare(self, golden: Golden, client: Client) -> Iterator[str]:
        require_same(self.path, golden.server, client.describe())
        return differences(golden.answers, _ask(client, _requests(with_long=LONG in golden.answers)))

    def _silent(self, server: Server, recorded: Iterable[str]) -> list[str]:
        fired = fire_counts(server.log)
        declined = self._promise.withdrawn(fired, read_declines(server.log))
        needed = [window for window in self._promise.windows if window not in declined]
        return [f"{window} never fired" for window in dict.fromkeys([*needed, *recorded]) if window not in fired]

    def _serving(self, build: Path) -> AbstractContextManager[Server]:
        return gate_server(self.rig, build, ["-m", self.model.files[0], *self.flags], DECLINES_ON)


def cache_of(flags: list[str]) -> KvCache:
    values = {flag.replace("_", "-").replace("--cache-type-", "-ct"): value for flag, value in pairwise(flags)}
    return KvCache(values.get("-ctk", F16_CACHE.k), values.get("-ctv", F16_CACHE.v))


def _requests(with_long: bool) -> list[str]:
    return [name for name in PROMPT_TOKENS if with_long or name != LONG]


def _ask(client: Client, names: Iterable[str]) -> dict[str, Completion]:
    answers = {}
    for name in names:
        prompt = fixed_prompt(PROMPT_TOKENS[name])
        if name == LONG:
            whole = client.complete(prompt, LONG_STEPS, TOP)
            answers[name] = Completion(whole.tokens[-STEPS:], whole.top[-STEPS:])
            continue
        for _ in range(WARM_UPS + 1):
            answers[name] = client.complete(prompt, STEPS, TOP)
    return answers


def _require_varied(answers: Mapping[str, Completion], model: Model) -> None:
    for answer in answers.values():
        require_varied([np.array(list(row.values())) for row in answer.top], model.files[0])
