"""The end-to-end gate: a server's answers to fixed requests equal the golden's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggml_flashrt.checks.identity.expected import expected_windows
from ggml_flashrt.console import notice
from ggml_flashrt.documents import write_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.golden import Golden, describe_setup, differences, read_golden, require_same
from ggml_flashrt.gates.protocols import PROTOCOLS, Client, Completion, ServerFailure
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import Server, running_server
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from ggml_flashrt.models.inspect import Model

PROMPT_TOKENS = {"decode": 1, "batch": 24, "prefill": 160}
EXACT = ["decode"]  # no batch ever has two tokens, so stock's bits hold with every default window on
STEPS = 16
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
        if url:
            yield from self._compare(golden, self._client(url))
            return
        with self._serving(self.rig.builds.flashrt) as server:
            problems = list(self._compare(golden, self._client(server.url)))
        yield from problems + self._silent(server, golden.fired)

    def update(self) -> Iterator[str]:
        """Record stock's answers, and FlashRT's where windows reorder sums. After a problem nothing is written."""
        from_stock = EXACT if self.rig.builds.devices else list(PROMPT_TOKENS)
        with self._serving(self.rig.builds.stock) as server:
            description = self._client(server.url).describe()
            stock = _ask(self._client(server.url), from_stock)
        with self._serving(self.rig.builds.flashrt) as server:
            answers = _ask(self._client(server.url), PROMPT_TOKENS)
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

    def _client(self, url: str) -> Client:
        return PROTOCOLS[self.protocol](url, self.seconds)

    def _compare(self, golden: Golden, client: Client) -> Iterator[str]:
        require_same(self.path, golden.server, client.describe())
        return differences(golden.answers, _ask(client, PROMPT_TOKENS))

    def _silent(self, server: Server, recorded: Iterable[str]) -> list[str]:
        needed = expected_windows(self.model, self.rig.switched_off()) if self.rig.builds.devices else []
        fired = fire_counts(server.log)
        return [f"{window} never fired" for window in dict.fromkeys([*needed, *recorded]) if window not in fired]

    @contextmanager
    def _serving(self, build: Path) -> Iterator[Server]:
        environment = self.rig.environment(build, STATS_ON)
        environment.pop("LLAMA_API_KEY", None)
        started = False
        try:
            with running_server(build, ["-m", self.model.files[0], *self.flags], environment) as server:
                started = True
                yield server
        except UserError as error:
            # Stock has started with this model and these flags, now or when the golden was recorded.
            if not started and build == self.rig.builds.flashrt:
                raise ServerFailure(error.message) from error
            raise
        finally:
            if started:
                self.rig.show(server.log)


def _ask(client: Client, names: Iterable[str]) -> dict[str, Completion]:
    answers = {}
    for name in names:
        prompt = [300 + 37 * position % 701 for position in range(PROMPT_TOKENS[name])]
        for _ in range(WARM_UPS + 1):
            answers[name] = client.complete(prompt, STEPS, TOP)
    return answers
