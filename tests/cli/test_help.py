"""--help, of every command."""

import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from otel_trajeval.cli.main import app


def words_of(command, *words):
    yield words
    for name, child in getattr(command, "commands", {}).items():
        yield from words_of(child, *words, name)


@pytest.mark.parametrize("words", list(words_of(get_command(app))), ids=" ".join)
def test_help_shows_no_python_type_and_cuts_no_summary(words):
    shown = CliRunner().invoke(app, [*words, "--help"], terminal_width=78).stdout
    _, usage, _ = shown.partition("Usage:")

    assert usage and "--help" in shown
    assert re.findall(r".*<\w.*>.*|.*[a-z,]\.\.\.$", shown, re.MULTILINE) == []
