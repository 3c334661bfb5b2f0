"""Whether llama-server will be able to listen where its flags say."""

import errno
import socket
from collections.abc import Mapping, Sequence
from itertools import pairwise

from ggml_flashrt.errors import UserError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9931


def require_free_port(flags: Sequence[str], environment: Mapping[str, str]) -> None:
    """Refuse a port that is in use. Any other fault in the address is left for the server to report."""
    values = dict(pairwise(flags))
    hosts = values.get("--host", environment.get("LLAMA_ARG_HOST", DEFAULT_HOST))
    port = values.get("--port", environment.get("LLAMA_ARG_PORT", str(DEFAULT_PORT)))
    if not port.isdecimal() or int(port) > 65535:
        raise UserError(f"{port!r} is not a port; give --port a number up to 65535.")
    if "--reuse-port" in flags or "LLAMA_ARG_REUSE_PORT" in environment:
        return
    for host in filter(None, map(str.strip, hosts.split(","))):
        if not host.endswith(".sock") and _in_use(host, int(port)):
            raise UserError(f"port {port} on {host} is in use; stop the program that has it, or give another --port.")


def _in_use(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
