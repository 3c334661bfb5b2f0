"""A started server, and a hub on loopback that stands in for the real one in every test here."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "c" * 40
REPOSITORY = "someone/tiny-GGUF"
FILE = "tiny-NVFP4.gguf"


class Started:
    def __init__(self, url, log):
        self.url, self.log = url, log

    def ask(self, path, body=None, status=200, tls=None):
        """The answer as JSON, or as text where it is none."""
        address = self.url.partition("://")[2]
        client = HTTPSConnection(address, timeout=120, context=tls) if tls else HTTPConnection(address, timeout=120)
        with closing(client):
            client.request("GET" if body is None else "POST", path, body and json.dumps(body))
            response = client.getresponse()
            text = response.read().decode(errors="replace")
        assert response.status == status, text
        return json.loads(text) if "json" in response.headers["Content-Type"] else text

    def tokens(self, tls=None, **fields):
        request = {"prompt": "Hello", "n_predict": 4, "ignore_eos": True, "temperature": 0, "return_tokens": True}
        return self.ask("/completion", request | fields, tls=tls)["tokens"]


@pytest.fixture(scope="session")
def hub_server(tiny_model):
    data = tiny_model("llama").read_bytes()
    listing = [{"type": "file", "path": FILE, "size": len(data), "lfs": {"oid": hashlib.sha256(data).hexdigest()}}]
    routes = {
        f"/api/models/{REPOSITORY}/refs": json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]}).encode(),
        f"/api/models/{REPOSITORY}/tree/{COMMIT}?recursive=true": json.dumps(listing).encode(),
        f"/{REPOSITORY}/resolve/{COMMIT}/{FILE}": data,
    }

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in routes else 404)
            self.send_header("Content-Length", len(routes.get(self.path, b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(routes.get(self.path, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repository, server.file_url = REPOSITORY, f"{server.url}/{REPOSITORY}/resolve/{COMMIT}/{FILE}"
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def hub(hub_server, monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL_ENDPOINT", hub_server.url)
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
    return hub_server


@pytest.fixture(autouse=True)
def config(monkeypatch, tmp_path):
    """The path of the user's config.ini, which does not exist yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/llama.cpp").mkdir(parents=True)
    return tmp_path / "config/llama.cpp/config.ini"


@pytest.fixture
def started():
    """A function that runs a command line until it listens; keywords are environment variables."""

    @contextmanager
    def start(command, **variables):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LLAMA_ARG_THREADS": "1"}
        environment |= {name: str(value) for name, value in variables.items()}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with (
            subprocess.Popen([*map(str, command)], env=environment, process_group=0, **output) as process,
            ThreadPoolExecutor(1) as drain,
        ):
            try:
                log = ""
                while not (address := re.search(r"listening on (https?://\S+)\n", log)):
                    line = process.stdout.readline()
                    assert line, log
                    log += line
                drain.submit(process.stdout.read)
                yield Started(address[1], log)
            finally:
                os.killpg(process.pid, signal.SIGKILL)  # with a router's children

    return start


@pytest.fixture
def serve(host, started, command_line):
    """The same for `serve` with these flags."""
    return lambda *flags, **variables: started(
        command_line("ggml-flashrt", "serve", "--no-self-check", *flags), **variables
    )
