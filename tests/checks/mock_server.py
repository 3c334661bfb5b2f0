"""Stands in for llama-server's OpenAI routes, on loopback. A token is a character.

Its argument is a JSON file with these optional keys. Beside that file it keeps `.memory`, a row as nvidia-smi prints
it, and `.requests`, the bodies that it was sent.

  answers  the answer to each prompt; to any other it gives as many tokens as were asked for
  fault    error, short, cut, break, stall or die: what happens from request `at` on; forget, leak or teardown
  at       0 by default
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PLAN_FILE = Path(sys.argv[1])
PLAN = json.loads(PLAN_FILE.read_text())
PLAIN_ROUTES = {
    "/health": lambda _body: {"status": "ok"},
    "/props": lambda _body: {"default_generation_settings": {"n_ctx": 4096}},
    "/tokenize": lambda body: {"tokens": [{"piece": piece} for piece in body["content"][:5000]]},
}
prompts, lock = [], threading.Lock()


def note_memory():
    used = 500 + (len(prompts) if PLAN.get("fault") == "leak" else 0)
    PLAN_FILE.with_suffix(".part").write_text(f"{os.getpid()}, {used}\n")
    PLAN_FILE.with_suffix(".part").replace(PLAN_FILE.with_suffix(".memory"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps(PLAIN_ROUTES[self.path](None)))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path in PLAIN_ROUTES:
            return self.reply(200, json.dumps(PLAIN_ROUTES[self.path](body)))
        prompt = body["messages"][0]["content"] if "chat" in self.path else body["prompt"]
        with lock, PLAN_FILE.with_suffix(".requests").open("a") as log:
            fault = PLAN.get("fault") if len(prompts) >= PLAN.get("at", 0) else None
            cached = max((len(old) for old in prompts[-50:] if prompt.startswith(old)), default=0)
            prompts.append(prompt)
            print(json.dumps(body), file=log)
            note_memory()
        if fault == "die":
            print("CUDA error: planted", flush=True)
            os._exit(9)
        if fault == "stall":
            threading.Event().wait()
        if fault == "error":
            return self.reply(500, json.dumps({"error": {"message": "planted"}}))
        text = PLAN.get("answers", {}).get(prompt, "x" * (body["max_tokens"] - (fault == "short")))
        details = {"cached_tokens": 0 if fault == "forget" else cached}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(text), "prompt_tokens_details": details}
        if not body.get("stream"):
            return self.reply(
                200, json.dumps({"choices": [{"text": text, "message": {"content": text}}], "usage": usage})
            )
        events = [{"choices": [{"text": piece, "delta": {"content": piece}}]} for piece in text]
        events += {"cut": [], "break": [{"error": {"message": "planted"}}]}.get(
            fault, [{"choices": [], "usage": usage}]
        )
        self.reply(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events), "text/event-stream")

    def reply(self, status, text, kind="application/json"):
        with suppress(ConnectionError):  # a cancelled stream
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, lambda *_: os._exit(9 if PLAN.get("fault") == "teardown" else 0))
note_memory()
with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
