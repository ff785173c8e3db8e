"""A scripted model on loopback that speaks Anthropic's and OpenAI's HTTP APIs."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def judgement(*failure_steps, **fields):
    """A judge's reply. Each failure step is a step id, or a dict of the fields that matter to the test."""
    blank = {"category": "invented_information", "explanation": "It has no source.", "evidence": "", "tool_error": None}
    steps = [blank | (step if isinstance(step, dict) else {"step_id": step}) for step in failure_steps]
    return {
        "observations": [],
        "root_cause": "It has no source." if steps else "",
        "failure_steps": steps,
        "scores": dict.fromkeys(("goal", "grounding", "execution", "recovery"), 0.2 if steps else 1.0),
    } | fields


@dataclass
class Reply:
    """`content` is text, or a value to send as JSON text. `stop` is the provider's own stop reason."""

    content: object = ""
    stop: str | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0.0
    input_tokens: int = 1000
    output_tokens: int = 100


class ModelServer:
    """Answers with each of `replies` in turn, and then the last again. A callable is given the request's body."""

    def __init__(self, *replies, port=0):
        self.replies = list(replies) or [judgement()]
        self.requests = []
        self.headers = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.model = self
        self._server.handle_error = lambda *_: None  # clients that give up are part of the tests
        self.anthropic_url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai_url = f"{self.anthropic_url}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request, headers):
        with self._lock:
            reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
            self.requests.append(request)
            self.headers.append(headers)
        reply = reply(request) if callable(reply) else reply
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        self._closing.wait(reply.delay)
        return reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.model.answer(request, {name.lower(): value for name, value in self.headers.items()})
        text = reply.content if isinstance(reply.content, str) else json.dumps(reply.content)
        if reply.status != 200:
            body = {"type": "error", "error": {"type": "api_error", "message": text}}
        else:
            body = (_anthropic if self.path.endswith("/messages") else _openai)(request["model"], text, reply)
        data = json.dumps(body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _anthropic(model, text, reply):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [{"type": "thinking", "thinking": "", "signature": "x"}, {"type": "text", "text": text}],
        "stop_reason": reply.stop or "end_turn",
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def _openai(model, text, reply):
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [
            {"index": 0, "finish_reason": reply.stop or "stop", "message": {"role": "assistant", "content": text}}
        ],
        "usage": {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens},
    }
