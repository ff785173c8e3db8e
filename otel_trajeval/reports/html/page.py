"""The template, its style, its scripts and its data, joined into one file."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from otel_trajeval.reports.html.data import page_data
from otel_trajeval.reports.patterns import Group
from otel_trajeval.reports.selection import Run
from otel_trajeval.settings import Settings
from otel_trajeval.text.jsontext import dumps

# They share one scope, and each uses only those before it.
SCRIPTS = ("dom.js", "figures.js", "charts.js", "overview.js", "run.js", "main.js")


def render_page(runs: Sequence[Run], groups: Sequence[Group], settings: Settings) -> str:
    """Trace content enters only as JSON, and the scripts write it only as text nodes."""
    style, script = _source("report.css"), "\n".join(map(_source, SCRIPTS))
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(_source("report.html"))
    return template.render(
        policy=f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        style=style,
        script=script,
        # With no "<" in it, nothing can end the element or open a comment.
        data=dumps(page_data(runs, groups, settings)).replace("<", "\\u003c"),
    )


def _source(name: str) -> str:
    return files("otel_trajeval.reports.html").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
