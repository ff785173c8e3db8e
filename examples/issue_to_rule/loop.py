"""Goes the whole way from failures to a rule, and on to an alert when the failure comes back.

    python examples/issue_to_rule/loop.py

It prints each command that it runs, and works in a temporary folder. The model that proposes the rule and the chat
that gets the alert are stand-ins on this machine, so no key is needed.
"""

import json
import os
import re
import runpy
import sys
import threading
from contextlib import chdir, redirect_stdout
from http.server import BaseHTTPRequestHandler, HTTPServer
from tempfile import TemporaryDirectory, TemporaryFile

from agent import serve_customers

from otel_trajeval import Guard

REPLY = {
    "reasoning": "The failed runs refund after a lookup that timed out. The passing ones have read the order.",
    "rule": "tools: {issue_refund: {after: [lookup_order]}}",
    "question": "Was a refund made without the order having been read?",
}


class StandIns(BaseHTTPRequestHandler):
    """A model with one reply, and a webhook that keeps what it is sent."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/webhook":
            self.server.alerts.append(request["text"])
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": json.dumps(REPLY)}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


def trajeval(arguments: str, *, show: bool = True) -> str:
    """Run the command, in this process because that is quicker, and return its output."""
    print(f"\n$ trajeval {arguments}", flush=True)
    sys.argv = ["trajeval", *arguments.split()]
    with TemporaryFile("w+", encoding="utf-8") as output:
        try:
            with redirect_stdout(output):
                runpy.run_module("otel_trajeval", run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise
        output.seek(0)
        text = output.read()
    print(text if show else "", end="")
    return text


def show_issues() -> list[dict]:
    issues = [json.loads(line) for line in trajeval("issues list store --format json", show=False).splitlines()]
    for issue in issues:
        print("{id} is {state}, with {runs} runs: {title}".format(**issue))
    return issues


def main(address: str, alerts: list[str]) -> None:
    print("Version 1.0 fails for two customers, for one reason.")
    trajeval(f"diagnose {serve_customers('1.0')} --store store", show=False)
    issue = show_issues()[0]["id"]

    rule = f"issues rule store {issue} --policy policy.yaml"
    offer = trajeval(f"{rule} --judge openai:stand-in --judge-url {address}/v1")
    trajeval(f"{rule} {re.search('--accept [0-9a-f]+', offer)[0]}")

    print("\nVersion 1.1 puts its tools behind the Guard.")
    runs = serve_customers("1.1", Guard("policy.yaml"))
    trajeval(f"diagnose {runs} --store store --policy policy.yaml", show=False)
    trajeval(f"issues resolve store {issue} --version 1.1")

    print("\nVersion 1.2 loses the Guard in a rewrite.")
    alert = f"--alert --set alert_webhook={address}/webhook"
    trajeval(f"diagnose {serve_customers('1.2')} --store store --policy policy.yaml {alert}", show=False)
    show_issues()
    print("\nThe webhook received:", *alerts, sep="\n")


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder), HTTPServer(("127.0.0.1", 0), StandIns) as server:
        os.environ["TRAJEVAL_DATA_DIR"] = "data"
        server.alerts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        main(f"http://127.0.0.1:{server.server_port}", server.alerts)
        server.shutdown()
