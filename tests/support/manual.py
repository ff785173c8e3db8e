"""Follows a page of the manual as a reader would, with every address turned into one of the test's own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path

from markdown_it import MarkdownIt

from otel_trajeval.judge import load_rubric
from otel_trajeval.policy import load_policy
from otel_trajeval.settings import load_settings
from otel_trajeval.signals import load_profile
from tests.support.backend import Backend, eventually
from tests.support.model_server import ModelServer
from tests.support.paths import ROOT
from tests.support.peers import Addresses

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted((ROOT / "examples").rglob("*.md"))]
GETTING_STARTED = ROOT / "docs" / "guides" / "getting-started.md"
TRACE_AN_AGENT = ROOT / "docs" / "guides" / "trace-an-agent.md"

# Lines that the default suite leaves to another.
INSTALLS = re.compile(r"^(?:python3 -m venv|\. \.venv/bin/activate|pip install).*\n", re.MULTILINE)
STARTS_JAEGER = re.compile(r"^jaeger .*\n", re.MULTILINE)
MAKES = re.compile(r"^make .*\n", re.MULTILINE)

_READY = re.compile("ready, listening|the page is at|Everything is ready")
_LOADERS = {
    "trajeval.yaml": load_settings,
    "policy.yaml": load_policy,
    "rubric.yaml": load_rubric,
    "rules.yaml": lambda path: load_profile(str(path)),
}


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Each block of code, however it is fenced or indented, with its language."""
    return [(token.info, token.content) for token in _tokens(page) if token.type in ("fence", "code_block")]


def inline_code(page):
    return [child.content for token in _tokens(page) for child in token.children or () if child.type == "code_inline"]


class Reader(ExitStack):
    """Unless `addresses` says otherwise, the backend is a loopback OTLP server and the model is scripted."""

    def __init__(self, folder, *, skip=(INSTALLS, STARTS_JAEGER, MAKES)):
        super().__init__()
        self.folder, self.skip, self.printed = folder, skip, ""
        for name in ("examples", "collector_config"):
            shutil.copytree(ROOT / name, folder / name)
        self.backend = self.enter_context(Backend())
        model = self.enter_context(ModelServer())
        self.addresses = Addresses(
            {8080: model.anthropic_url.removeprefix("http://"), 24317: f"127.0.0.1:{self.backend.grpc_port}"}
        )
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(folder),
            "ANTHROPIC_BASE_URL": model.anthropic_url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.backend.grpc_url,
            "TRAJEVAL_GRPC": self.addresses[4317],
            "TRAJEVAL_UI_LISTEN": "127.0.0.1:0",
            "TRAJEVAL_HTTP": "127.0.0.1:0",
            "TRAJEVAL_ROOT_GRACE_SECONDS": "0.2",
            "TRAJEVAL_WORKERS": "1",
        }

    def follow(self, language, text):
        """A block of `output` must have been printed by the block before it."""
        ways = {"sh": self._shell, "python": self._python, "yaml": self._yaml, "toml": self._toml, "output": self._saw}
        ways[language](self.addresses.translate(text.replace("jaeger:4317", "127.0.0.1:24317")))

    def _shell(self, text):
        for lines in self.skip:
            text = lines.sub("", text)
        self.printed = ""
        # Odd parts are servers: those sent to the background, and those that a reader would stop with Ctrl-C.
        parts = re.split(r"^(.* &|trajeval (?:serve|ui).*)$", text.replace("\\\n", ""), flags=re.MULTILINE)
        for number, part in enumerate(parts):
            if number % 2:
                self._serve(part)
            elif part.strip():
                self.printed += self.run("bash", "-e", "-o", "pipefail", "-c", part)

    def _python(self, text):
        name = named[1] if (named := re.match(r"# (\w+\.py)\n", text)) else "snippet.py"
        (self.folder / name).write_text(text, encoding="utf-8")
        self.printed = self.run(sys.executable, *(["-m", "pytest"] if "def test_" in text else []), name)

    def _yaml(self, text):
        name = text.partition("\n")[0].removeprefix("# ")
        # Left in place, the settings file would send the page's other commands to its example addresses.
        path = self.folder / name.replace("trajeval", "unused")
        path.write_text(text, encoding="utf-8")
        _LOADERS[name](path)

    def _toml(self, text):
        """Install its entry points, so that the page's later commands load them."""
        [(group, points)] = tomllib.loads(text)["project"]["entry-points"].items()
        package = self.folder / "snippet-1.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Name: snippet\nVersion: 1\n")
        (package / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{n} = {v}\n" for n, v in points.items()))

    def _saw(self, text):
        """An ellipsis stands for what is left out, and lines may wrap anywhere."""
        rest = " ".join(self.printed.split())
        for passage in filter(str.strip, text.split("…")):
            _, found, rest = rest.partition(" ".join(passage.split()))
            assert found, f"{passage}\nis not in\n{self.printed}"

    def run(self, *command):
        options = {"capture_output": True, "encoding": "utf-8", "timeout": 1200, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, cwd=self.folder, env=self.environment, **options)
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _serve(self, line):
        log = self.folder / f"server-{len(list(self.folder.glob('server-*')))}.log"
        with log.open("w") as output:
            command = ["bash", "-c", f"exec {line.removesuffix('&')}"]
            server = subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=output, stderr=output)
        self.callback(_end, server)
        eventually(lambda: _READY.search(log.read_text()) or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        if not line.endswith("&"):
            server.send_signal(signal.SIGINT)
            assert server.wait(120) == 0, log.read_text()


def follow_guide(name, folder, real):
    """Run a backend's guide, with each address or key that it shows replaced by the `real` one."""
    [commands] = [text for language, text in blocks(ROOT / "docs" / "guides" / name) if language == "console"]
    for shown, own in real.items():
        assert shown in commands
        commands = commands.replace(shown, own)
    with Reader(folder) as reader:
        reader.environment["ANTHROPIC_API_KEY"] = "scripted"
        reader.run("bash", "-e", "-c", commands.replace("$ ", ""))


def _end(server):
    with suppress(ProcessLookupError):
        server.kill()
    server.wait()
