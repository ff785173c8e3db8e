"""Flags that several commands share. None means not given, so that variables and trajeval.yaml apply."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from otel_trajeval.errors import ConfigError

if TYPE_CHECKING:
    from otel_trajeval.settings import Settings


class TextOrJson(StrEnum):
    text = "text"
    json = "json"


def _flag(name: str, metavar: str, description: str) -> Any:
    return Option(name, metavar=metavar, help=description, show_default=False)


Paths = Annotated[
    list[Path], Argument(metavar="PATH", help="Trace files, chat logs, folders or stores; - is standard input.")
]
Format = Annotated[TextOrJson, Option("--format", metavar="text|json", help="json prints one object per line.")]
Config = Annotated[Path | None, _flag("--config", "FILE", "The settings file.  [default: trajeval.yaml]")]
Assignments = Annotated[
    list[str] | None, _flag("--set", "KEY=VALUE", "Any setting in docs/configuration.md. May be repeated.")
]

Judge = Annotated[str | None, _flag("--judge", "SPEC", "offline (the default), anthropic:MODEL or openai:MODEL.")]
JudgeUrl = Annotated[str | None, _flag("--judge-url", "URL", "The base URL of a compatible server.")]
Policy = Annotated[Path | None, _flag("--policy", "FILE", "Hard rules that no score can waive.")]
Rules = Annotated[str | None, _flag("--rules", "FILE", "A rule profile, or the name of a shipped one.")]
Rubric = Annotated[Path | None, _flag("--rubric", "FILE", "Replaces the judge's rubric, or adds questions.")]
Budget = Annotated[int | None, _flag("--budget", "CHARS", "How much of a run the judge sees.  [default: 50000]")]
Sampling = Annotated[str | None, _flag("--sampling", "all|share|suspicious", "Which runs go to the model.")]
SampleShare = Annotated[float | None, _flag("--sample-share", "SHARE", "The sampled share.  [default: 0.1]")]
MaxUsd = Annotated[float | None, _flag("--max-usd-per-day", "USD", "A hard cap on the judge's cost.")]
MaxTokens = Annotated[int | None, _flag("--max-tokens-per-day", "N", "A hard cap on the judge's tokens.")]
GroupBy = Annotated[str | None, _flag("--group-by", "trace|conversation", "What counts as one run.")]
Store = Annotated[Path | None, _flag("--store", "DIR", "Keep verdicts and redacted trajectories here.")]
DataDir = Annotated[Path | None, _flag("--data-dir", "DIR", "Where the spool, spend ledger and judge cache live.")]
Delivery = Annotated[str | None, _flag("--delivery", "markers|annotate", "How the verdict gets into the trace.")]
Emit = Annotated[str | None, _flag("--emit", "all|verdicts", "Send the original spans too, or only the verdicts.")]
Protocol = Annotated[str | None, _flag("--protocol", "grpc|http", "The backend's OTLP protocol.")]


def settings_from(config: Path | None, assignments: list[str] | None, /, **flags: Any) -> "Settings":
    from otel_trajeval.settings.loading import load_settings, value_from_text

    given = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {key}: no value. Write --set {key}=VALUE.")
        key = key.replace("-", "_")
        given[key] = value_from_text(key, text)
    return load_settings(config, **given | {key: value for key, value in flags.items() if value is not None})
