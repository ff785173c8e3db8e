"""What can be checked of the shipped files without sending a span."""

import json
import re
import shlex
import subprocess
from urllib.parse import urlsplit

import pytest

from otel_trajeval.model import span as names
from otel_trajeval.settings import load_settings
from tests.support.paths import ROOT
from tests.support.peers import COLLECTOR, COMPOSE, CONFIGS, JAEGER, JAEGER_CONFIG, VARIABLE, Addresses

pytestmark = pytest.mark.backends

COLLECTOR_CONFIGS = sorted(CONFIGS.glob("*.yaml"))
PAGES = ("operations.md", "guides/getting-started.md")
GUIDE = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in PAGES)
DOCKERFILE = (ROOT / "Dockerfile").read_text(encoding="utf-8")
IMAGE_VARIABLES = dict(re.findall(r"^ENV (TRAJEVAL_\w+)=(\S+)$", DOCKERFILE, re.MULTILINE))


def validate(program, config, env=None):
    command = [program, "validate", "--config", config]
    return subprocess.run(command, env=env or {}, capture_output=True, encoding="utf-8", timeout=120)


@pytest.fixture(scope="module")
def services():
    if not COMPOSE.is_file():
        pytest.skip("scripts/build-backends installs Docker Compose only where it finds micromamba")
    command = [COMPOSE, "--file", ROOT / "compose.yaml", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env={}, timeout=120))["services"]


@pytest.mark.parametrize("config", COLLECTOR_CONFIGS, ids=lambda config: config.name)
def test_the_collector_validates_a_configuration_and_would_refuse_a_slip_in_it(config, tmp_path):
    checked = validate(COLLECTOR, config)
    assert checked.returncode == 0, checked.stderr

    slipped = tmp_path / config.name
    slipped.write_text(config.read_text(encoding="utf-8").replace("queue_size", "queue_sise"), encoding="utf-8")
    assert "queue_sise" in validate(COLLECTOR, slipped).stderr


@pytest.mark.parametrize("config", [*COLLECTOR_CONFIGS, JAEGER_CONFIG], ids=lambda config: config.name)
def test_every_address_is_a_documented_variable_that_defaults_to_loopback(config):
    text = config.read_text(encoding="utf-8")
    addresses = re.findall(r"^ *(?:endpoint|hostnames): (.+)$", text, re.MULTILINE)
    assert {VARIABLE.fullmatch(address)[1] for address in addresses} == set(Addresses().variables(config))
    assert [name for name, _ in VARIABLE.findall(text) if f"`{name}`" not in GUIDE] == []
    assert config.name in GUIDE


def test_the_traceql_queries_name_only_attributes_that_are_written():
    queried = set(re.findall(r"\b(?:span|event)\.((?:trajeval|gen_ai)\.[a-z_.]+)", GUIDE))
    written = {*map(str, vars(names).values()), names.SCORE_PREFIX + "grounding"}
    assert queried
    assert queried <= written


@pytest.mark.parametrize(("name", "program"), [("collector", COLLECTOR), ("jaeger", JAEGER)])
def test_compose_gives_each_peer_a_configuration_that_it_accepts(services, name, program):
    service = services[name]
    [config] = [volume["source"] for volume in service["volumes"] if volume["target"] == service["command"][-1]]
    checked = validate(program, config, service["environment"])
    assert checked.returncode == 0, checked.stderr
    assert service["environment"].keys() <= dict(VARIABLE.findall((ROOT / config).read_text(encoding="utf-8"))).keys()


def test_compose_joins_the_three_and_publishes_only_on_loopback(services, monkeypatch):
    receiver = services["trajeval"]
    for name, value in (IMAGE_VARIABLES | receiver["environment"]).items():
        monkeypatch.setenv(name, value or "")
    settings = load_settings()

    assert services["collector"]["environment"]["RECEIVER_ENDPOINT"] == settings.grpc.replace("0.0.0.0", "trajeval")
    assert services["jaeger"]["environment"]["JAEGER_OTLP"] == urlsplit(settings.forward).netloc.replace(
        "jaeger", "0.0.0.0"
    )
    [policy] = [volume["source"] for volume in receiver["volumes"] if volume["target"] == str(settings.policy)]
    assert (ROOT / policy).is_file()
    assert "ports" not in receiver
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_dockerfile_copies_what_exists_and_is_not_ignored():
    lines = re.findall(r"^COPY (?!--from)(.+)$", DOCKERFILE, re.MULTILINE)
    sources = {source for line in lines for source in shlex.split(line)[:-1]}
    ignored = (ROOT / ".dockerignore").read_text(encoding="utf-8").split()
    assert sources == {pattern[1:] for pattern in ignored if pattern.startswith("!")}
    assert [source for source in sources if not (ROOT / source).exists()] == []
