"""A build's llama-server, run for the length of a `with` block."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import describe_exit
from ggml_flashrt.host.tools import Command, failure

LISTENING = re.compile(r"listening on (http://127\.0\.0\.1:\d+)\s")
SCHEDULING = re.compile(r"^(?:State|\w+_ctxt_switches):\s*(\w+)", re.MULTILINE)  # in a thread's status, under /proc
START_SECONDS = 600
REST_SECONDS = 3
STOP_SECONDS = 30
SILENCE_SECONDS = 1800  # a long prompt on a CPU sends nothing for many minutes
POLL_SECONDS = 0.02
_DIRECT = build_opener(ProxyHandler({}))  # a proxy in the environment cannot reach this machine's loopback


def gpu_flags(context: int) -> tuple[str, ...]:
    """The flags with which a check's server runs a whole model on the GPU."""
    return ("-ngl", "99", "-fa", "on", "-c", str(context))


class Server:
    """A running server. Its log stays readable after it has stopped, and then has the overlay's fire counts."""

    def __init__(self, log: Path, pid: int) -> None:
        self.url = ""
        self.pid = pid
        self.status = 0  # its exit status, once it has stopped
        self.hung = False
        self._log: Path | str = log

    @property
    def log(self) -> str:
        return self._log if isinstance(self._log, str) else self._log.read_text(errors="replace")

    @property
    def ending(self) -> str:
        """How and why it ended badly."""
        if self.hung:
            return f"it was still running {STOP_SECONDS:g} s after SIGTERM, and was killed"
        return describe_exit(self.status, self.log)

    def keep_log(self) -> None:
        self._log = self.log

    def require_clean_exit(self) -> None:
        """Once it has stopped. A crash at shutdown comes after every answer, so nothing else shows it."""
        if self.status != 0:
            raise UserError(f"the server ended badly: {self.ending}; -v shows its log.")


@contextmanager
def running_server(
    build: Path, flags: Command, environment: Mapping[str, str], start_seconds: float = START_SECONDS
) -> Iterator[Server]:
    """Yield `build`'s server once it is healthy, on a loopback port that the system picks.

    `environment` is the whole environment, such as `Rig.environment` gives.
    """
    command: Command = [build / "llama-server", *flags, "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = Server(Path(log.name), process.pid)
        try:
            server.url = _wait_for_health(process, server, f"{build.name}'s llama-server", start_seconds)
            yield server
        finally:
            server.hung = not _stop(process)
            server.status = process.returncode
            server.keep_log()


@contextmanager
def open_request(url: str, body: object = None) -> Iterator[HTTPResponse]:
    """POST `body` as JSON, or GET without one. A refusal or a broken connection is a UserError."""
    data = None if body is None else json.dumps(body).encode()
    try:
        request = Request(url, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=SILENCE_SECONDS) as response:
            yield response
    except HTTPError as error:
        answer = " ".join(error.read(300).decode(errors="replace").split())
        raise UserError(f"{url} answered {error.code} {answer}; check the server's model and flags.") from error
    except (OSError, HTTPException) as error:
        raise UserError(f"{url} gave no answer: {error}; check that the server is running.") from error


def request_json(url: str, body: object = None) -> Any:
    with open_request(url, body) as response:
        try:
            return json.load(response)
        except ValueError as error:
            raise UserError(f"{url} did not answer in JSON; check that it is a llama-server.") from error


def _wait_for_health(process: subprocess.Popen[bytes], server: Server, name: str, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while process.poll() is None:
        if address := LISTENING.search(server.log):
            with suppress(UserError):
                request_json(f"{address[1]}/health")
                return address[1]
        if time.monotonic() > deadline:
            raise UserError(f"{name} was not ready within {seconds:g} s; use a faster disk, and leave its log on.")
        time.sleep(POLL_SECONDS)
    raise failure(f"{name} did not start", server.log, "check the model and the server's flags")


def _stop(process: subprocess.Popen[bytes]) -> bool:
    """Ask first, because the overlay prints its statistics at teardown. False if it had to be killed."""
    try:
        _wait_for_rest(process)
    finally:
        process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return False
    return True


def _wait_for_rest(process: subprocess.Popen[bytes]) -> None:
    """Wait until every thread has slept through a poll, which is when stock's server takes a signal safely.

    Its handler locks the task queue, so it deadlocks if it interrupts a thread that holds the lock, as one does just
    after an answer. A signal that comes between "listening" and the start of its loop is forgotten.
    """
    deadline = time.monotonic() + REST_SECONDS
    before = None
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            now = [SCHEDULING.findall((thread / "status").read_text()) for thread in threads]
            if now == before and all(state == "S" for state, *_ in now):
                return
            before = now
        time.sleep(POLL_SECONDS)
