"""The page in a real browser, and a real receiver that serves it."""

import json
import re
from contextlib import contextmanager
from urllib.parse import urlencode

import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support.backend import eventually
from tests.support.command import json_lines, trajeval
from tests.support.paths import EXAMPLES
from tests.support.receiver import Receiver

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 844}
POLICY = EXAMPLES / "support_desk" / "policy.yaml"


class Site(Receiver):
    """`trajeval serve --ui` on a store, with the example's policy."""

    def __init__(self, folder):
        self.store = folder / "store"
        flags = ("--ui", "--store", self.store, "--policy", POLICY)
        super().__init__(folder, *flags, ui_listen="127.0.0.1:0", trace_url="http://localhost:16686")

    def __enter__(self):
        self.start()
        self.address = eventually(lambda: re.search(r"http://\S+#token=[\w-]+", self.log))[0]
        return self

    @contextmanager
    def tracing(self, service="support-desk"):
        """A provider of the real SDK. Its spans have reached the receiver when the block ends."""
        provider = TracerProvider(resource=Resource.create({"service.name": service}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(self.url()), max_queue_size=10_000))
        yield provider
        provider.shutdown()

    def stored_runs(self):
        base, token = self.address.split("#token=")
        return requests.get(f"{base}api/state", headers={"Authorization": f"Bearer {token}"}, timeout=60).json()["runs"]

    def ask(self, *command, flags=()):
        """What a command prints of the store, as JSON lines."""
        result = trajeval(*command, self.store, "--format", "json", *flags)
        assert result.returncode == 0, result.stderr
        return json_lines(result.stdout) if command[0] == "issues" else json.loads(result.stdout)


class Visitor:
    """One person's browser. `problems` holds every console message, script error and request to somewhere else."""

    def __init__(self, browser, address, **options):
        self.context = browser.new_context(**{"viewport": DESKTOP} | options)
        self.page, self.base, self.problems = self.context.new_page(), address.partition("#")[0], []
        self.page.set_default_timeout(20_000)
        self.page.on("console", lambda message: self.problems.append(message.text))
        self.page.on("pageerror", lambda error: self.problems.append(error.stack))
        self.page.on("request", lambda asked: asked.url.startswith(self.base) or self.problems.append(asked.url))
        self.address = address

    def enter(self):
        """Open the address as it was printed."""
        return self._load(self.address)

    def open(self, screen, **params):
        """Load a screen afresh, as one does who has been here before and follows a link."""
        if token := self.address.partition("#token=")[2]:
            self.page.add_init_script(f"if (location.host) localStorage.trajevalToken = {json.dumps(token)}")
        return self._load(f"{self.base}#/{screen}?{urlencode(params)}")

    def _load(self, address):
        if self.page.url != "about:blank":
            self.page.goto("about:blank")
        self.page.goto(address)
        self.page.locator("h1").wait_for()
        return self.page

    def excuse(self, text):
        """Chromium itself logs a request that fails, so a test that causes one says so."""
        self.problems[:] = [problem for problem in self.problems if text not in problem]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fact(page, name):
    return page.locator(f".facts div:has(> dt:text-is('{name}')) dd")


def tile(page, name):
    return page.locator(f".tile:has(> span:text-is('{name}')) strong")
