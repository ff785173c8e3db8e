"""`serve --ui`."""

import re
import socket

import requests

from tests.support.backend import Backend, eventually
from tests.support.receiver import Receiver, encoded
from tests.support.spans import agent, execute


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_page_shows_new_runs_to_its_own_token_only_and_ends_with_the_receiver(tmp_path):
    spans = encoded([root := agent("root"), execute("weigh", 1, root, "{}", "3 kg")])
    flags = "--ui", "--ui-listen", "127.0.0.1:0"
    with Backend() as backend, Receiver(tmp_path, *flags, tokens="sender", forward=backend.grpc_url) as receiver:
        port, token = re.search(r"the page is at http://127.0.0.1:(\d+)/#token=(\S+)", receiver.log).groups()

        def runs(token):
            return requests.get(f"http://127.0.0.1:{port}/api/runs", headers={"Authorization": f"Bearer {token}"})

        assert receiver.post(spans, Authorization=f"Bearer {token}").status_code == 401
        assert receiver.post(spans, Authorization="Bearer sender").status_code == 200
        eventually(lambda: root.trace_id in runs(token).text)
        assert runs("sender").status_code == 401
        assert receiver.stop() == 0
    eventually(lambda: not is_listening(int(port)))


def test_a_page_that_cannot_be_served_stops_start_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        receiver = Receiver(tmp_path, "--ui", "--ui-listen", f"127.0.0.1:{taken.getsockname()[1]}")
        receiver.launch()
        assert receiver.process.wait(120) == 2
    assert re.fullmatch(r"trajeval: --ui-listen \S+ the port is in use\. .*\n", receiver.log)
