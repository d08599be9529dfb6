"""An OpenAI-compatible server on loopback, as the fixture `mock`."""

import contextlib
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    """Replies with what `server.reply` gives for the question: a status, "slow", or the content.

    Before that, `server.respond` sees the whole request, and may give a status and a body instead.
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((request, self.headers["Authorization"]))
        if response := self.server.respond(request):
            return self.send(*response)
        reply = self.server.reply(request["messages"][0]["content"])
        if reply == "slow":
            return time.sleep(1.5)
        choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop" if reply else "length"}
        body = {"choices": [choice] * min(request.get("n", 1), self.server.most_choices)}
        if self.server.usage:
            body["usage"] = self.server.usage
        if isinstance(reply, int):
            body = {"error": {"message": f"refused {self.headers['Authorization']}"}}
        return self.send(reply if isinstance(reply, int) else 200, body)

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients abandon requests on purpose.
            super().handle_error(request, client_address)


@contextlib.contextmanager
def served():
    server = MockServer(("127.0.0.1", 0), Handler)
    server.requests, server.most_choices, server.reply = [], 99, lambda question: "Yes"
    server.respond = lambda request: None
    server.usage = None  # What each reply reports.
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTRL_CACHE", str(tmp_path / "cache"))
    with served() as server:
        yield server
