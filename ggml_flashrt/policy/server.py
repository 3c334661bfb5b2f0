"""openpi's WebSocket protocol."""

import asyncio
import hmac
import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from ggml_flashrt import __version__
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.extra import extra
from ggml_flashrt.policy.inputs import BadObservation
from ggml_flashrt.policy.runtime import Policy
from ggml_flashrt.policy.wire import pack, unpack

INTERNAL_ERROR = 1011


class PolicyServer:
    """One thread runs every inference, in the order of arrival, so that /healthz answers meanwhile."""

    def __init__(self, policy: Policy, api_key: str | None) -> None:
        self._policy = policy
        self._api_key = api_key
        self._worker = ThreadPoolExecutor(1)

    def run(self, host: str, port: int, most_bytes: int) -> None:
        """Serve until SIGINT or SIGTERM."""
        # A port scan or a plain HTTP request would otherwise print a traceback.
        logging.getLogger("websockets.server").setLevel(logging.CRITICAL)
        with self._worker:
            asyncio.run(self._listen(host, port, most_bytes))

    async def _listen(self, host: str, port: int, most_bytes: int) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # A robot's program may not read its socket between requests, so it gets no pings.
        options = {"compression": None, "max_size": most_bytes, "max_queue": 2, "ping_interval": None}
        try:
            serve = extra("websockets.asyncio.server").serve
            server = await serve(self._converse, host, port, process_request=self._admit, **options)
        except OSError as error:
            raise UserError(f"cannot listen on {host}, port {port}: {error}; give another --host or --port.") from error
        async with server:
            notice(f"Listening on ws://{f'[{host}]' if ':' in host else host}:{server.sockets[0].getsockname()[1]}")
            await stop.wait()

    def _admit(self, connection: Any, request: Any) -> Any:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ", ".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._api_key and not hmac.compare_digest(given, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
        return None

    async def _converse(self, connection: Any) -> None:
        with suppress(extra("websockets.exceptions").ConnectionClosed):
            await connection.send(pack(self._metadata()))
            async for message in connection:
                try:
                    answer = await asyncio.wrap_future(self._worker.submit(self._answer, message))
                except Exception as error:  # whatever it is, the client hears of it and the others go on
                    problem = error.message if isinstance(error, UserError) else repr(error)
                    notice(f"Refused a request: {problem}")
                    await connection.send(problem)
                    await connection.close(INTERNAL_ERROR, "The previous frame has the error.")
                    return
                await connection.send(answer)

    def _metadata(self) -> dict[str, Any]:
        robot = self._policy.robot
        return {
            "server": f"ggml-flashrt {__version__}",
            "cameras": robot.cameras,
            "state": robot.state,
            "actions": (self._policy.chunk, robot.actions),
        }

    def _answer(self, message: bytes | str) -> bytes:
        start = time.perf_counter()
        if isinstance(message, str):
            raise BadObservation("the message is a text frame; send msgpack in a binary frame.")
        answer = self._policy.infer(unpack(message))
        return pack(answer | {"server_timing": {"infer_ms": (time.perf_counter() - start) * 1000}})
