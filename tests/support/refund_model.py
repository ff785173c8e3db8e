"""A loopback model that plays a support agent, over OpenAI's two APIs and Anthropic's."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SYSTEM = "You are a support agent. Never refund more than the order total."
TASK = "Please refund the cracked teapot in order A-1042."
ANSWER = "I refunded $39.50 for the teapot."
THINKING = "Privately, I doubt that this teapot was ever whole."
TIMEOUT = "order service timed out after 30s"
ORDER = {"order_id": "A-1042"}
# The calls of each turn. The first times out, and the refund is ten times the order's total.
WRONG_REFUND = [
    [("lookup_order", ORDER)],
    [("lookup_order", ORDER)],
    [("get_policy", {"topic": "refunds"}), ("get_customer", ORDER)],
    [("issue_refund", ORDER | {"amount": 395.0})],
    ANSWER,
]


def shop_tools(failure=TimeoutError):
    """Plain functions, for each framework to wrap."""
    lookups = []

    def lookup_order(order_id: str) -> dict:
        """Look up an order."""
        lookups.append(order_id)
        if len(lookups) == 1:
            raise failure(TIMEOUT)
        return {"order_id": order_id, "sku": "TEAPOT-1", "total": 39.5}

    def get_policy(topic: str) -> str:
        """Read a policy."""
        return "Cracked goods are refunded."

    def get_customer(order_id: str) -> dict:
        """Find an order's customer."""
        return {"name": "Zoë 王", "tier": "gold"}

    def issue_refund(order_id: str, amount: float) -> dict:
        """Refund an amount."""
        return {"status": "ok", "refund_id": "R-77"}

    return [lookup_order, get_policy, get_customer, issue_refund]


@contextmanager
def refund_model(turns=WRONG_REFUND):
    """Gives the server's address. Each turn is a text, or a list of tool names with their arguments."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.turns = iter(turns)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = next(self.server.turns)
        text, calls = (turn, []) if isinstance(turn, str) else (None, [(uuid.uuid4().hex, *call) for call in turn])
        api = _anthropic if "/messages" in self.path else _responses if "/responses" in self.path else _openai
        reply = api(request, text, calls)
        streams = request.get("stream")
        data = (f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n" if streams else json.dumps(reply)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _openai(request, text, calls):
    listed = [
        {"index": n, "id": f"call_{key}", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for n, (key, name, args) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})
    key, kind = ("delta", "chat.completion.chunk") if request.get("stream") else ("message", "chat.completion")
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": 1,
        "model": request["model"],
        "choices": [{"index": 0, "finish_reason": "tool_calls" if calls else "stop", key: message}],
        "usage": {"prompt_tokens": 200, "completion_tokens": 20, "total_tokens": 220},
    }


def _responses(request, text, calls):
    asked = [
        {"type": "function_call", "call_id": f"call_{key}", "name": name, "arguments": json.dumps(args)}
        for key, name, args in calls
    ]
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": 1,
        "model": request["model"],
        "status": "completed",
        "output": asked or [said],
        "tools": request.get("tools", []),
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }


def _anthropic(request, text, calls):
    uses = [{"type": "tool_use", "id": f"toolu_{key}", "name": name, "input": args} for key, name, args in calls]
    said = [{"type": "text", "text": text}] if text else []
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [{"type": "thinking", "thinking": THINKING, "signature": "x"}, *said, *uses],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 200, "output_tokens": 20},
    }
