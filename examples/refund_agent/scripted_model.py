"""A stand-in for Claude on loopback. It speaks the Messages API, and says the same things every time."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


def script(refund):
    """The model's turns, in order."""
    return [
        [say("I will look up the order."), use("lookup_order", order_id="A-1042")],
        [say("That timed out, so I will try again."), use("lookup_order", order_id="A-1042")],
        [use("get_policy", topic="damaged items"), use("get_customer", customer_id="C-88")],
        [use("issue_refund", order_id="A-1042", amount=refund)],
        [say("I am sorry about the teapot. I have refunded $39.50, under refund R-77.")],
    ]


def say(text):
    return {"type": "text", "text": text}


def use(tool, **arguments):
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:12]}", "name": tool, "input": arguments}


def reply(request, content):
    return {
        "id": f"msg_{uuid.uuid4().hex[:12]}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": content,
        "stop_reason": "tool_use" if content[-1]["type"] == "tool_use" else "end_turn",
        "usage": {"input_tokens": len(json.dumps(request)) // 4, "output_tokens": len(json.dumps(content)) // 4},
    }


@contextmanager
def scripted_model(refund):
    """Serve the script for the length of the block, and yield its URL."""
    turns = iter(script(refund))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply(request, next(turns))).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
