"""A real agent's traces in a real Phoenix, and Phoenix's API as a user would call it."""

import subprocess
from pathlib import Path

import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_trajeval.otlp import spans_from_proto
from tests.support.backend import eventually
from tests.support.paths import ROOT
from tests.support.servers import PHOENIX_AGENT, PHOENIX_OFFLINE, bare_environment


class Project:
    def __init__(self, url, name):
        self.url, self.name, self.address = url, name, f"phoenix+{url}/{name}"

    def get(self, route, **query):
        reply = requests.get(f"{self.url}/v1/projects/{self.name}/{route}", {"limit": 1000, **query}, timeout=120)
        return reply.json()["data"] if reply.ok else []

    def annotations(self):
        spans = [span["context"] for span in self.get("spans")]
        on_traces = self.get("trace_annotations", trace_ids=list({span["trace_id"] for span in spans}))
        return on_traces + self.get("span_annotations", span_ids=[span["span_id"] for span in spans])

    def run_agent(self, folder, *amounts):
        """Trace the refund agent into the project, and return the OTLP file of the same spans."""
        file = Path(folder, f"{self.name}.pb")
        variables = {"PHOENIX_COLLECTOR_ENDPOINT": self.url, "LANGSMITH_TRACING": "false", **PHOENIX_OFFLINE}
        command = [PHOENIX_AGENT.python, "-m", "tests.servers.phoenix_agent", self.name, file, *map(str, amounts)]
        env = bare_environment(str(folder), PYTHONPATH=str(ROOT), **variables)
        subprocess.run(command, env=env, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=600)
        count = len(spans_from_proto(ExportTraceServiceRequest.FromString(file.read_bytes())))
        eventually(lambda: len(self.get("spans")) == count)
        return file
