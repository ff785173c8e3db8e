"""The manual's walk-throughs with the real Jaeger and Collector, but for the part that needs Docker."""

import json
import os
from contextlib import contextmanager

import pytest

from tests.support.backend import eventually
from tests.support.manual import GETTING_STARTED, INSTALLS, Reader, blocks
from tests.support.paths import ROOT
from tests.support.peers import CACHE, CONFIGS, JAEGER, JAEGER_CONFIG

pytestmark = pytest.mark.backends

[WALK_THROUGH] = [text for _, text in blocks(ROOT / "docs" / "guides" / "production.md") if "build-backends" in text]


@contextmanager
def reader_with_real_peers(folder):
    with Reader(folder, skip=[INSTALLS]) as reader:
        del reader.addresses[24317]
        for config in (JAEGER_CONFIG, CONFIGS / "inline.yaml"):
            reader.environment |= reader.addresses.variables(config)
        reader.environment["PATH"] += f"{os.pathsep}{JAEGER.parent}"
        reader.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{reader.addresses[4317]}"
        yield reader


def root_causes(reader):
    search = WALK_THROUGH[WALK_THROUGH.index("curl") :]
    found = json.loads(reader.run("bash", "-c", reader.addresses.translate(search))).get("result", {})
    scopes = [scope for resource in found.get("resourceSpans", ()) for scope in resource["scopeSpans"]]
    return sorted(span["name"] for scope in scopes for span in scope["spans"] if span["name"].startswith("1. "))


def test_getting_started_ends_with_a_failed_run_in_jaeger_for_each_way_in(tmp_path):
    with reader_with_real_peers(tmp_path) as reader:
        for block in blocks(GETTING_STARTED):
            reader.follow(*block)
        eventually(lambda: root_causes(reader) == ["1. invented info", "1. policy violation"])


def test_the_walk_through_with_a_collector_ends_with_the_failed_run_in_jaeger(tmp_path):
    commands = WALK_THROUGH.replace("$ ", "").replace("scripts/", f"{ROOT}/scripts/")
    commands = commands.replace("~/.cache/otel-trajeval", str(CACHE))
    with reader_with_real_peers(tmp_path) as reader:
        # The Collector would serve its own metrics on a fixed port.
        reader.follow("sh", commands.replace("inline.yaml", "inline.yaml --set service.telemetry.metrics.level=none"))
        eventually(lambda: root_causes(reader) == ["1. policy violation"])
