"""Another tool gets an environment of its own, and runs where it can neither reach a network nor be reached."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import Absent, Row, show

_UNSHARE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    extra_requirements: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def python(self) -> Path:
        return Path.home() / ".cache/otel-trajeval" / f"{self.name}-{self.version}" / "bin/python"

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


def show_isolated(module: str, peer: Peer, measure: Callable[[], Iterable[Row | Absent]]) -> None:
    """Install the peer, and run the module again in a network namespace, where it measures."""
    if sys.argv[1:] == ["--isolated"] and has_only_loopback():
        show(measure())
    elif sys.argv[1:] or not _can_isolate():
        show(
            [Absent(f"Beside {peer}", "needs `unshare`, `ip` and leave to make a network namespace with only loopback")]
        )
    elif not peer.install():
        show([Absent(f"Beside {peer}", "it could not be installed")])
    else:
        sys.exit(subprocess.call([*_UNSHARE, sys.executable, "-m", module, "--isolated"]))


def _can_isolate() -> bool:
    return bool(shutil.which("unshare")) and subprocess.run([*_UNSHARE, "true"], check=False).returncode == 0
