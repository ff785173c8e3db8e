"""Checks a command that the manual names without running it: its program, subcommand, flags and variables exist."""

import re
from functools import cache

from typer.main import get_command

from otel_trajeval.cli.main import app
from otel_trajeval.settings import Settings
from tests.support.paths import ROOT

_VARIABLES = {"TRAJEVAL_CONFIG", *(f"TRAJEVAL_{key.upper()}" for key in Settings.model_fields)}
_FLAG = re.compile(r"(?<!\S)--[a-z][\w-]*")


@cache
def _flags_by_command():
    def walk(name, command):
        yield name, {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        for child_name, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {child_name}", child)

    return dict(walk("trajeval", get_command(app)))


def _flags_of_script(path):
    return {"--help", *re.findall(r'add_argument\(\s*"(--[\w-]+)"', path.read_text(encoding="utf-8"))}


def _program(line, page):
    """Whether what the line starts exists, and the flags that it takes. None where it is not ours to know."""
    commands = _flags_by_command()
    if named := re.match(r"trajeval( rules| issues)?( [a-z]+)?(?!\S)", line):
        return named[0] in commands, commands.get(named[0], set())
    if named := re.match(r"(?!jaeger )(rules |issues )?[a-z]+(?= --)", line):
        return _program(f"trajeval {line}", page)
    if named := re.match(r"make (\S+)", line):
        return f"\n{named[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), None
    if named := re.match(r"\S*python -m ((?:benchmarks|scripts)\S*)", line):
        module = ROOT / named[1].replace(".", "/")
        path = module / "__main__.py" if module.is_dir() else module.with_suffix(".py")
        return path.is_file(), _flags_of_script(path) if path.is_file() else None
    if line.startswith("--"):
        return True, set().union(*commands.values(), *map(_flags_of_script, page.parent.glob("*.py")))
    return True, None


def unknown_in(line, page):
    """What the line names that does not exist."""
    line = line.removeprefix("$ ").partition(" #")[0].strip()
    exists, flags = _program(line, page)
    paths = re.findall(r"(?<!\S)(?:scripts|tests|examples|benchmarks|collector_config|\.ci)/[\w./-]*", line)
    return [
        *([] if exists else [line]),
        *(flag for flag in _FLAG.findall(line) if flags is not None and flag not in flags),
        *(name for name in re.findall(r"TRAJEVAL_[A-Z_]+", line) if name not in _VARIABLES),
        *(path for path in paths if not (ROOT / path).exists()),
    ]
