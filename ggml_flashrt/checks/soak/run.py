"""Running the soak's clients against one server."""

import asyncio
import time
from collections.abc import Iterator

from ggml_flashrt.checks.soak.client import RequestFailed, connect, send
from ggml_flashrt.checks.soak.memory import Gauge
from ggml_flashrt.checks.soak.traffic import Request, Traffic, read_corpus, rounds
from ggml_flashrt.checks.soak.verdict import Tally
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.server import request_json

WARM_UP_SHARE = 5  # warm-up adds a fifth to the time
READING_SECONDS = 1
PROGRESS_SECONDS = 30


def run_soak(url: str, traffic: Traffic, seconds: float, timeout: float, gauge: Gauge | None) -> tuple[Tally, Tally]:
    """The tallies of warm-up and of the soak. The first failed request ends both."""
    context = request_json(f"{url}/props")["default_generation_settings"]["n_ctx"]
    if context < traffic.request_tokens:
        raise UserError(
            f"a slot's context of {context:,} cannot hold the {traffic.request_tokens:,} tokens of the largest "
            "request; give a smaller --longest or -n."
        )
    corpus = read_corpus(url)
    clients = [rounds(traffic, corpus, number) for number in range(traffic.clients)]

    async def phase(name: str, length: float) -> Tally:
        notice(f"{name}: {traffic.clients} clients for {length:g} s")
        tally, start = Tally(), time.monotonic()
        running = {asyncio.create_task(_run_client(url, plan, start + length, timeout, tally)) for plan in clients}
        next_report = start + PROGRESS_SECONDS
        while running and not tally.failures:
            ended, running = await asyncio.wait(running, timeout=READING_SECONDS)
            await asyncio.gather(*ended)
            if gauge and (used := await asyncio.to_thread(gauge.read)) is not None:
                tally.readings.append(used)
            tally.seconds = time.monotonic() - start
            if time.monotonic() > next_report:
                notice(f"  {tally.seconds:.0f} s: {sum(tally.requests.values()):,} requests")
                next_report += PROGRESS_SECONDS
        return tally

    warm_up = asyncio.run(phase("Warm-up", seconds / WARM_UP_SHARE))
    return warm_up, Tally() if warm_up.failures else asyncio.run(phase("Soak", seconds))


async def _run_client(url: str, plan: Iterator[list[Request]], end: float, timeout: float, tally: Tally) -> None:
    """Send whole rounds, at least one, so that every kind of request is met however short the run."""
    async with connect(url) as client:
        try:
            for requests in plan:
                for request in requests:
                    usage = await send(client, request, timeout)
                    tally.add(request.kind, usage.prompt, usage.cached, usage.generated)
                    tally.drafted_tokens += usage.drafted
                    tally.accepted_tokens += usage.accepted
                if time.monotonic() >= end:
                    return
        except RequestFailed as failure:
            tally.failures.append(str(failure))
