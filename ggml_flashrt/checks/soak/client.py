"""One request through the official OpenAI client. Only this file imports it, since a bundle does not carry it."""

import asyncio
from dataclasses import dataclass
from typing import Any

import openai

from ggml_flashrt.checks.soak.traffic import Request


class RequestFailed(Exception):
    """An error, a wrong answer or none in time. This fails the soak."""


@dataclass(frozen=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0


def connect(url: str) -> openai.AsyncOpenAI:
    """A client that takes no proxy from the environment, and hides no failure behind a retry."""
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=None, http_client=direct)


async def send(client: openai.AsyncOpenAI, request: Request, seconds: float) -> Usage:
    """The server's counts, which a cancelled stream does not get."""
    name = f"a {request.kind} {'chat ' * request.chat}{'stream' if request.stream else 'request'}"
    try:
        async with asyncio.timeout(seconds):
            parts = await _exchange(client, request)
    except TimeoutError as error:
        raise RequestFailed(f"{name} did not end within {seconds:g} s") from error
    except Exception as error:  # the client passes on its HTTP library's errors when a stream breaks
        raise RequestFailed(f"{name} got {type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    if len(parts) == request.cancel_after:
        return Usage()
    usage = getattr(parts[-1], "usage", None) if parts else None
    if usage is None:
        raise RequestFailed(f"{name} ended before its last event")
    if usage.completion_tokens != request.generated:
        raise RequestFailed(f"{name} got {usage.completion_tokens} tokens, not {request.generated}")
    cached = getattr(usage.prompt_tokens_details, "cached_tokens", None) or 0
    timings = getattr(parts[-1], "timings", None) or {}
    drafts = (timings.get(name, 0) for name in ("draft_n", "draft_n_accepted"))
    return Usage(usage.prompt_tokens, cached, usage.completion_tokens, *drafts)


async def _exchange(client: openai.AsyncOpenAI, request: Request) -> list[Any]:
    """The answer, or the chunks that were read of its stream."""
    fields: dict[str, Any] = {
        "model": "soak",
        "max_tokens": request.generated,
        "temperature": request.temperature,
        "seed": request.seed,
        "extra_body": {"ignore_eos": True},
    }
    if request.stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    answer: Any
    if request.chat:
        answer = await client.chat.completions.create(messages=[{"role": "user", "content": request.prompt}], **fields)
    else:
        answer = await client.completions.create(prompt=request.prompt, **fields)
    if not request.stream:
        return [answer]
    chunks: list[Any] = []
    async with answer:
        while len(chunks) != request.cancel_after and (chunk := await anext(answer, None)) is not None:
            chunks.append(chunk)
    return chunks
