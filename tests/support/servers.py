"""Real servers that are written in Python: how each is installed, and started with no way to reach a network.

`python -m tests.support.servers COMMAND...` installs them all, and runs the command in a network namespace that has
only loopback. Phoenix needs that, since its gRPC port listens on every address.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import requests

from tests.support.peers import CACHE
from tests.support.receiver import free_port

UNSHARE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@dataclass(frozen=True)
class Peer:
    """Another tool, in a pinned environment of its own outside the checkout."""

    name: str
    version: str
    extra_requirements: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def python(self) -> Path:
        return CACHE / f"{self.name}-{self.version}" / "bin/python"

    def install(self) -> bool:
        uv = (sys.executable, "-m", "uv", "--quiet")
        requirements = (f"{self.name}=={self.version}", *self.extra_requirements)
        create = [*uv, "venv", "--allow-existing", "--python", sys.executable, self.python.parents[1]]
        fill = [*uv, "pip", "install", "--python", self.python, *requirements]
        return all(subprocess.run(command, check=False).returncode == 0 for command in (create, fill))


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def bare_environment(home: str, **variables: str) -> dict[str, str]:
    """With none of the user's keys, proxies or settings."""
    return {"PATH": os.environ["PATH"], "HOME": home, **variables}


def can_isolate() -> bool:
    return bool(shutil.which("unshare")) and subprocess.run([*UNSHARE, "true"], check=False).returncode == 0


# The OpenTelemetry of its own container image. It does not start with the newest.
PHOENIX = Peer("arize-phoenix", "20.26.1", ("opentelemetry-sdk==1.45.0", "opentelemetry-instrumentation==0.66b0"))
_LANGGRAPH = ("langgraph==1.3.6", "langchain==1.7.1", "langchain-openai==1.8.11")
# The agents that the tests of MLflow and Langfuse trace run here too.
MLFLOW = Peer("mlflow", "3.19.0", ("langfuse==5.3.0", *_LANGGRAPH))
PHOENIX_AGENT = Peer(
    "arize-phoenix-otel",
    "0.17.2",
    (
        "langchain-core==1.9.7",
        "langchain-openai==1.8.11",
        "langgraph==1.3.6",
        "openinference-instrumentation-langchain==0.1.90",
        "opentelemetry-sdk==1.45.0",
    ),
)
PEERS = [MLFLOW, PHOENIX, PHOENIX_AGENT]

PHOENIX_OFFLINE = {
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
    "PHOENIX_HOST": "127.0.0.1",
}
MLFLOW_OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class RunningPhoenix(NamedTuple):
    url: str
    grpc_address: str
    pid: int


@contextmanager
def running_phoenix(folder: str) -> Iterator[RunningPhoenix]:
    """Start a Phoenix that keeps its database in the folder."""
    assert has_only_loopback(), "Phoenix listens on every address. Run this through `python -m tests.support.servers`."
    http, grpc = free_port(), free_port()
    places = {"PHOENIX_WORKING_DIR": folder, "PHOENIX_PORT": str(http), "PHOENIX_GRPC_PORT": str(grpc)}
    command, log = [PHOENIX.python.with_name("phoenix"), "serve"], Path(folder, "phoenix.log")
    env, url = bare_environment(folder, **PHOENIX_OFFLINE, **places), f"http://127.0.0.1:{http}"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, cwd=folder, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 600
            while not _answers(f"{url}/readyz"):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield RunningPhoenix(url, f"127.0.0.1:{grpc}", server.pid)
        finally:
            server.kill()


@contextmanager
def running_mlflow(folder: str) -> Iterator[str]:
    """Start an MLflow that keeps its database in the folder, and give its address."""
    port, log = free_port(), Path(folder, "mlflow.log")
    command = [MLFLOW.python.with_name("mlflow"), "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    env, url = bare_environment(folder, **MLFLOW_OFFLINE), f"http://127.0.0.1:{port}"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, cwd=folder, stdout=output, stderr=output, process_group=0) as server,
    ):
        try:
            deadline = time.monotonic() + 600
            while not _answers(f"{url}/health"):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield url
        finally:
            # The command starts the server as a process of its own.
            os.killpg(server.pid, signal.SIGKILL)


def _answers(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(url, timeout=60).ok
    return False


if __name__ == "__main__":
    if not can_isolate():
        sys.exit("The servers need `unshare`, `ip` and leave to make a network namespace with only loopback.")
    if not all(peer.install() for peer in PEERS):
        sys.exit("A server could not be installed.")
    sys.exit(subprocess.call([*UNSHARE, *sys.argv[1:]]))
