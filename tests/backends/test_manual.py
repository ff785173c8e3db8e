"""The walk-through in docs/backends.md, but for the part that needs Docker."""

import os
from pathlib import Path

import pytest

from tests.support.backend import eventually
from tests.support.manual import Reader, blocks
from tests.support.paths import ROOT
from tests.support.receiver import free_port

pytestmark = pytest.mark.backends

DEFAULT_PORTS = {
    "COLLECTOR_GRPC": 4317,
    "COLLECTOR_HTTP": 4318,
    "COLLECTOR_RETURN": 4319,
    "RECEIVER_ENDPOINT": 14317,
    "TRAJEVAL_HTTP": 14318,
    "JAEGER_OTLP": 24317,
    "JAEGER_UI": 16686,
    "JAEGER_QUERY_GRPC": 16685,
}


def test_the_walk_through_ends_with_the_failed_run_in_jaeger(tmp_path):
    [session] = [text for _, text in blocks(ROOT / "docs" / "backends.md") if "build-backends" in text]
    commands = session.replace("$ ", "").replace("scripts/", f"{ROOT}/scripts/")
    commands = commands.replace("~/.cache", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    own = {variable: f"127.0.0.1:{free_port()}" for variable in DEFAULT_PORTS}
    with Reader(tmp_path) as reader:
        reader.addresses = {f"127.0.0.1:{port}": own[variable] for variable, port in DEFAULT_PORTS.items()}
        reader.environment |= own | {
            "BACKEND_ENDPOINT": own["JAEGER_OTLP"],
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{own['COLLECTOR_GRPC']}",
        }
        # The Collector would serve its own metrics on a fixed port.
        reader.follow("sh", commands.replace("inline.yaml", "inline.yaml --set service.telemetry.metrics.level=none"))
        search = commands.splitlines()[-1].replace("127.0.0.1:16686", own["JAEGER_UI"])
        eventually(lambda: "policy_violation" in reader.run("bash", "-c", search))
