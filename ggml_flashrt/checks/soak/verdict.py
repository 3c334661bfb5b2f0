"""What a soak counted, and what fails it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ggml_flashrt.checks.soak.memory import Memory


@dataclass
class Tally:
    seconds: float = 0.0
    requests: dict[str, int] = field(default_factory=dict)  # of each kind
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    reused: int = 0  # follow-ups that got half their prompt from the cache; unrelated prompts share a token or two
    failures: list[str] = field(default_factory=list)
    readings: list[int] = field(default_factory=list)  # of device memory, in MiB
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def add(self, kind: str, prompt: int, cached: int, generated: int) -> None:
        self.requests[kind] = self.requests.get(kind, 0) + 1
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.generated_tokens += generated
        self.reused += kind == "follow-up" and 2 * cached >= prompt


def find_problems(
    warm_up: Tally, soak: Tally, memory: Memory | None, slack: int, require_drafts: bool = False
) -> Iterator[str]:
    if failures := warm_up.failures + soak.failures:
        yield from dict.fromkeys(failures)
    elif not soak.reused:
        yield "the prompt cache was never reused"
    if require_drafts and not failures and not soak.drafted_tokens:
        yield "the server drafted no token"
    if memory and memory.growth > slack:
        yield f"device memory grew by {memory.growth:,} MiB after warm-up"


def format_tally(name: str, tally: Tally) -> str:
    kinds = "".join(f", {count:,} {kind}" for kind, count in tally.requests.items())
    drafts = f" {tally.drafted_tokens:,} drafted, {tally.accepted_tokens:,} accepted." if tally.drafted_tokens else ""
    return (
        f"{name}: {tally.seconds:.0f} s, {len(tally.failures)} failed{kinds}; {tally.reused:,} follow-ups reused the "
        f"cache. {tally.prompt_tokens:,} tokens in, {tally.cached_tokens:,} of them cached, "
        f"{tally.generated_tokens:,} out.{drafts}"
    )


def format_memory(memory: Memory) -> str:
    return (
        f"Device memory of {memory.of}: at most {memory.warm_up_peak:,} MiB in warm-up and {memory.peak:,} MiB after; "
        f"{memory.end:,} MiB at the end."
    )
