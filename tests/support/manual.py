"""Follows a page of the manual as a reader would, with every address turned into one of the test's own."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from otel_trajeval.judge.rubric import load_rubric
from otel_trajeval.policy import load_policy
from otel_trajeval.settings import load_settings
from otel_trajeval.signals.profile import load_profile
from tests.support.backend import Backend, eventually
from tests.support.model_server import ModelServer
from tests.support.paths import ROOT
from tests.support.receiver import free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "examples").rglob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_READY = re.compile("ready, listening|Everything is ready")
_LOADERS = {
    "trajeval.yaml": load_settings,
    "policy.yaml": load_policy,
    "rubric.yaml": load_rubric,
    "rules.yaml": lambda path: load_profile(str(path)),
}
# Each has a suite of its own, which installs things or takes long. Here make only checks that the target exists.
_STAND_INS = {r"^make ": f"make --dry-run -C {ROOT} ", r"^pip install \.": f"make --dry-run -C {ROOT} test-install"}


def blocks(page):
    return _BLOCK.findall(page.read_text(encoding="utf-8"))


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        for name in ("examples", "collector_config"):
            shutil.copytree(ROOT / name, folder / name)
        self.backend = self.enter_context(Backend())
        model = self.enter_context(ModelServer())
        self.addresses = {
            "127.0.0.1:8080": model.anthropic_url.removeprefix("http://"),
            "127.0.0.1:24317": f"127.0.0.1:{self.backend.grpc_port}",
            "jaeger:4317": f"127.0.0.1:{self.backend.grpc_port}",
            "127.0.0.1:4317": f"127.0.0.1:{free_port()}",
        }
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(folder),
            "ANTHROPIC_BASE_URL": model.anthropic_url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.backend.grpc_url,
            "TRAJEVAL_GRPC": self.addresses["127.0.0.1:4317"],
            "TRAJEVAL_HTTP": "127.0.0.1:0",
            "TRAJEVAL_ROOT_GRACE_SECONDS": "0.2",
            "TRAJEVAL_WORKERS": "1",
        }

    def follow(self, language, text):
        {"sh": self._shell, "python": self._python, "yaml": self._yaml}[language](text)

    def _shell(self, text):
        for address, own in self.addresses.items():
            text = text.replace(address, own)
        for pattern, stand_in in _STAND_INS.items():
            text = re.sub(pattern, stand_in, text, flags=re.MULTILINE)
        # Odd parts are servers: those sent to the background, and those that a reader would stop with Ctrl-C.
        parts = re.split(r"^(.* &|trajeval serve.*)$", text.replace("\\\n", ""), flags=re.MULTILINE)
        for number, part in enumerate(parts):
            if number % 2:
                self._serve(part)
            elif part.strip():
                self.run("bash", "-e", "-o", "pipefail", "-c", part)

    def _python(self, text):
        (self.folder / "snippet.py").write_text(text, encoding="utf-8")
        self.run(sys.executable, *(["-m", "pytest"] if "def test_" in text else []), "snippet.py")

    def _yaml(self, text):
        name = text.partition("\n")[0].removeprefix("# ")
        # Left in place, the settings file would send the page's other commands to its example addresses.
        path = self.folder / name.replace("trajeval", "unused")
        path.write_text(text, encoding="utf-8")
        _LOADERS[name](path)

    def run(self, *command):
        options = {"capture_output": True, "encoding": "utf-8", "timeout": 600, "stdin": subprocess.DEVNULL}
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


def _end(server):
    with suppress(ProcessLookupError):
        server.kill()
    server.wait()
