"""The flags that several commands share, and the settings, filters and inputs that they name.

A flag's default is None, which means not given, so that variables and trajeval.yaml apply.
"""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from otel_trajeval.cli.output import Problems, complain
from otel_trajeval.errors import ConfigError

if TYPE_CHECKING:
    from otel_trajeval.issues import StoreSnapshot
    from otel_trajeval.reports import Filter, WeightedVerdict
    from otel_trajeval.settings import Settings
    from otel_trajeval.sources import LoadedRun, RunFilter


class TextOrJson(StrEnum):
    text = "text"
    json = "json"


def _flag(name: str, metavar: str, description: str) -> Any:
    return Option(name, metavar=metavar, help=description, show_default=False)


# These are text, since Path would drop a slash from an address.
Paths = Annotated[
    list[str],
    Argument(
        metavar="PATH",
        help="Trace files, chat logs, folders, stores, or a backend such as phoenix+http://localhost:6006/PROJECT"
        " (also mlflow+, langfuse+ and jaeger+); - is standard input.",
    ),
]
Format = Annotated[TextOrJson, Option("--format", metavar="text|json", help="json prints one object per line.")]
Config = Annotated[Path | None, _flag("--config", "FILE", "The settings file.  [default: trajeval.yaml]")]
Assignments = Annotated[
    list[str] | None, _flag("--set", "KEY=VALUE", "Set any setting in docs/configuration.md. May be repeated.")
]

_JUDGES = "offline (the default), or PROVIDER:MODEL with anthropic, openai, bedrock, vertex, azure or ollama."
Judge = Annotated[str | None, _flag("--judge", "SPEC", _JUDGES)]
JudgeUrl = Annotated[
    str | None, _flag("--judge-url", "URL", "The base URL of the judge's server, if not the provider's.")
]
Policy = Annotated[Path | None, _flag("--policy", "FILE", "A policy: rules that fail any run that breaks them.")]
Rules = Annotated[str | None, _flag("--rules", "FILE", "A rule profile, or the name of a shipped one.")]
Rubric = Annotated[Path | None, _flag("--rubric", "FILE", "Replaces the judge's rubric, or adds questions.")]
Budget = Annotated[
    int | None, _flag("--budget", "CHARS", "How many characters of a run the judge sees.  [default: 50000]")
]
SecondLook = Annotated[bool, Option("--second-look", help="Judge a short text first, and ask again only if needed.")]
Sampling = Annotated[str | None, _flag("--sampling", "all|share|suspicious", "Which runs go to the model.")]
SampleShare = Annotated[
    float | None, _flag("--sample-share", "SHARE", "The share of runs to sample, from 0 to 1.  [default: 0.1]")
]
MaxUsd = Annotated[float | None, _flag("--max-usd-per-day", "USD", "A hard cap on the judge's cost.")]
MaxTokens = Annotated[int | None, _flag("--max-tokens-per-day", "N", "A hard cap on the judge's tokens.")]
GroupBy = Annotated[str | None, _flag("--group-by", "trace|conversation", "What counts as one run.")]
Store = Annotated[Path | None, _flag("--store", "DIR", "Keep verdicts and redacted trajectories here.")]
DataDir = Annotated[Path | None, _flag("--data-dir", "DIR", "Where the spool, spend ledger and judge cache live.")]
Delivery = Annotated[str | None, _flag("--delivery", "markers|annotate", "How the verdict gets into the trace.")]
Emit = Annotated[str | None, _flag("--emit", "all|verdicts", "Send the original spans too, or only the verdicts.")]
TraceUrl = Annotated[
    str | None, _flag("--trace-url", "URL", "Jaeger's address, or any URL with {trace_id}, for the page's links.")
]
Protocol = Annotated[str | None, _flag("--protocol", "grpc|http", "The backend's OTLP protocol.")]


VerdictPaths = Annotated[
    list[Path], Argument(metavar="PATH", help="Stores, files of JSON verdict lines, or folders of either.")
]
Since = Annotated[str | None, Option(metavar="TIME", help="Runs from this time: 2026-12-01, or an age such as 7d.")]
Until = Annotated[str | None, Option(metavar="TIME", help="Runs before this time.")]
Traces = Annotated[list[str] | None, _flag("--trace", "ID", "The run with this trace id. May be repeated.")]
Service = Annotated[str | None, Option(metavar="NAME", help="Runs of this service.")]
Agent = Annotated[str | None, Option(metavar="NAME", help="Runs of this agent.")]
Version = Annotated[str | None, Option(metavar="NAME", help="Runs of this version of the agent.")]
Category = Annotated[str | None, Option(metavar="NAME", help="Runs whose root cause is in this category.")]
JudgedBy = Annotated[str | None, Option("--judge", metavar="SPEC", help="Use only this judge's verdicts.")]


def settings_from(params: Mapping[str, Any]) -> "Settings":
    """Load the settings for a command's parameters. Each flag that is named like a setting sets it."""
    from otel_trajeval.settings import Settings, load_settings, value_from_text

    given = {}
    for assignment in params["assignments"] or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {key}: no value. Write --set {key}=VALUE.")
        key = key.replace("-", "_")
        given[key] = value_from_text(key, text)
    # A switch that is off was not given.
    flags = {key: value for key, value in params.items() if key in Settings.model_fields and value is not False}
    return load_settings(params["config"], **given | {key: value for key, value in flags.items() if value is not None})


def filter_from(params: Mapping[str, Any]) -> "Filter":
    """Return the filter that a command's parameters describe."""
    from otel_trajeval.reports.filters import parse_filter

    return parse_filter({**params, "judge": params.get("judged_by")}, prefix="--")


def run_filter_from(params: Mapping[str, Any]) -> "RunFilter":
    """Return the runs that a command's --since, --until and --trace ask for."""
    from otel_trajeval.inputs import run_filter

    return run_filter(params["since"], params["until"], params["traces"], prefix="--")


def load_runs(
    paths: Iterable[str], settings: "Settings", problems: Problems, wanted: "RunFilter | None" = None
) -> "Iterator[LoadedRun]":
    """Yield the runs at the paths. One that cannot be read is reported, and the others are still read."""
    from otel_trajeval.inputs import EVERY_RUN, read_runs

    return read_runs(list(paths), settings, problems.report, complain, wanted or EVERY_RUN)


def load_snapshot(paths: Sequence[Path], settings: "Settings", problems: Problems) -> "StoreSnapshot":
    """Return the verdicts, labels and decisions at the paths, and report what cannot be read."""
    from otel_trajeval.issues import read_snapshot

    gc.disable()  # As in `load_verdicts`.
    return read_snapshot(paths, settings, problems.report)


def load_verdicts(
    paths: Iterable[Path], wanted: "Filter", settings: "Settings", problems: Problems
) -> "Sequence[WeightedVerdict]":
    """Return each run's latest verdict that the filter admits, as the judge gave it, and report what cannot be read."""
    from otel_trajeval.reports import select
    from otel_trajeval.store import read_entries

    # Verdicts hold no cycles and live until the command ends, yet the collector would take longer than parsing.
    gc.disable()
    return select(read_entries(paths, settings, problems.report), wanted)
