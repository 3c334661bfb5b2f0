"""A server that a gate starts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.gates.protocols import ServerFailure
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import Server, running_server
from ggml_flashrt.host.stats import STATS_ON
from ggml_flashrt.host.tools import Command


@contextmanager
def gate_server(rig: Rig, build: Path, flags: Command, switches: Mapping[str, str]) -> Iterator[Server]:
    """A server that does not end well is a ServerFailure, and so is FlashRT's if it does not start."""
    server = None
    try:
        with running_server(build, flags, rig.environment(build, {**STATS_ON, **switches})) as server:
            yield server
    except UserError as error:
        # Stock has started with this model and these flags, now or when the golden was recorded.
        if server is None and build == rig.builds.flashrt:
            raise ServerFailure(error.message) from error
        raise
    except ServerFailure as failure:
        if server and server.status:
            raise ServerFailure(f"{_ending(build, server)}; {failure}") from failure
        raise
    finally:
        if server:
            rig.show(server.log)
    if server.status:
        raise ServerFailure(f"at shutdown, {_ending(build, server)}")


def _ending(build: Path, server: Server) -> str:
    return f"the {build.name} server ended badly: {server.ending}"
