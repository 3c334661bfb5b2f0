"""The host's RPC server, for the first device of a build. Usage: rpc_server.py BUILD ENDPOINT."""

import ctypes
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = "127.0.0.1"


def ggml(build):
    library = ctypes.CDLL(str(build / "libggml.so"))
    for name in ("dev_get", "rpc_add_server", "reg_dev_get", "dev_buffer_type", "buft_alloc_buffer"):
        getattr(library, f"ggml_backend_{name}").restype = ctypes.c_void_p
    return library


@contextmanager
def remote_device(build):
    """A `ggml_backend_dev_t` that another process serves."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = f"{LOOPBACK}:{port}"
    with subprocess.Popen([sys.executable, "-P", __file__, build, endpoint], stdout=subprocess.DEVNULL) as server:
        try:
            while not _listens(port):
                assert server.poll() is None, "the RPC server ended"
                time.sleep(0.1)
            library = ggml(build)
            registry = ctypes.c_void_p(library.ggml_backend_rpc_add_server(endpoint.encode()))
            yield library.ggml_backend_reg_dev_get(registry, ctypes.c_size_t(0))
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


if __name__ == "__main__":
    _library, _one = ggml(Path(sys.argv[1])), ctypes.c_size_t(1)
    _device = ctypes.c_void_p(_library.ggml_backend_dev_get(ctypes.c_size_t(0)))
    _library.ggml_backend_rpc_start_server(sys.argv[2].encode(), None, _one, _one, ctypes.byref(_device))
