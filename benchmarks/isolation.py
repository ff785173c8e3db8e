"""Measures another tool where it can neither reach a network nor be reached."""

import subprocess
import sys
from collections.abc import Callable, Iterable

from benchmarks.measure import Absent, Row, show
from tests.support.servers import UNSHARE, Peer, can_isolate, has_only_loopback


def show_isolated(module: str, peer: Peer, measure: Callable[[], Iterable[Row | Absent]]) -> None:
    """Install the peer, and run the module again in a network namespace, where it measures."""
    if sys.argv[1:] == ["--isolated"] and has_only_loopback():
        show(measure())
    elif sys.argv[1:] or not can_isolate():
        show(
            [Absent(f"Beside {peer}", "needs `unshare`, `ip` and leave to make a network namespace with only loopback")]
        )
    elif not peer.install():
        show([Absent(f"Beside {peer}", "it could not be installed")])
    else:
        sys.exit(subprocess.call([*UNSHARE, sys.executable, "-m", module, "--isolated"]))
