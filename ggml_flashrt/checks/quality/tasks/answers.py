"""Asking one build's server for a greedy answer to each task."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from textwrap import dedent

from tqdm import tqdm

from ggml_flashrt.checks.quality.tasks.file import Task
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import gpu_flags, request_json, running_server
from ggml_flashrt.host.stats import STATS_ON, fire_counts

PROMPT_TOKENS = 2048  # of room in each slot
END_OF_FUNCTION = ["\ndef ", "\nclass ", "\nif ", "\nprint", "\n#", "\n@", "\n```"]
CODE_BLOCK = re.compile(r"^( *)```[^\n]*\n(.*?)(?:^\1```|\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Asking:
    model: Path
    flags: tuple[str, ...]
    chat: bool
    generated: int
    clients: int

    @property
    def server_flags(self) -> tuple[str, ...]:
        context = self.clients * (PROMPT_TOKENS + self.generated)
        return (*gpu_flags(context), "-np", str(self.clients), *self.flags)

    def program(self, task: Task, answer: str) -> str:
        if not self.chat:
            return task.prompt + answer
        block = CODE_BLOCK.search(answer)
        return dedent(block[2]) if block else answer


@dataclass(frozen=True)
class Answers:
    texts: list[str]
    fired: dict[str, int]


def collect_answers(rig: Rig, build: Path, asking: Asking, tasks: Sequence[Task]) -> Answers:
    notice(f"Asking {build.name}: llama-server {' '.join(asking.server_flags)}")
    clients = ThreadPoolExecutor(asking.clients)
    with running_server(build, ["-m", asking.model, *asking.server_flags], rig.environment(build, STATS_ON)) as server:
        try:
            texts = list(tqdm(clients.map(partial(_ask, server.url, asking), tasks), total=len(tasks), disable=None))
        finally:
            clients.shutdown(wait=False, cancel_futures=True)  # after an interrupt, stopping the server ends the rest
    rig.show(server.log)
    server.require_clean_exit()
    return Answers(texts, fire_counts(server.log))


def _ask(url: str, asking: Asking, task: Task) -> str:
    stop = task.stop if task.stop is not None else [] if asking.chat else END_OF_FUNCTION
    body = {"temperature": 0, "cache_prompt": False, "max_tokens": asking.generated, "stop": stop}
    try:
        if not asking.chat:
            return request_json(f"{url}/v1/completions", body | {"prompt": task.prompt})["choices"][0]["text"]
        reply = request_json(
            f"{url}/v1/chat/completions", body | {"messages": [{"role": "user", "content": task.prompt}]}
        )
        return reply["choices"][0]["message"]["content"] or ""
    except UserError as error:
        raise UserError(f"{task.place}: {error.message}") from error
