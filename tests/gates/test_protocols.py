"""Servers that misbehave."""

import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread

import pytest

from ggml_flashrt.gates.protocols import LlamaServer, ServerFailure


def completion(tokens, logprob):
    steps = [{"top_logprobs": [{"id": token, "logprob": logprob}]} for token in tokens]
    return json.dumps({"tokens": tokens, "completion_probabilities": steps})


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (503, "Loading model", "answered 503 Loading model"),
        (200, "<html>", "did not answer in JSON"),
        (200, "{}", "another shape"),
        (200, completion([1, 2], None), "another shape"),
        (200, completion([1, 2], float("nan")), "finite log-probabilities"),
        (200, completion([1], -1.0), "did not give 2 tokens"),
        (200, None, "did not answer within 0.2 s"),
    ],
)
def test_a_bad_answer_fails_the_gate(status, body, cause):
    finished = Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            with suppress(ConnectionError):
                while body is None and not finished.wait(0.01):
                    self.wfile.write(b" ")
                self.wfile.write((body or "").encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ServerFailure, match=cause):
            LlamaServer(f"http://127.0.0.1:{server.server_port}", 60 if body else 0.2).complete([1], 2, 1)
        finished.set()
