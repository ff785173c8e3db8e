"""The public surface as lines of text, each a promise of its own, so that an addition changes no other line."""

import dataclasses
import inspect
import tomllib
from enum import EnumType
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typer.main import get_command

import otel_trajeval
from otel_trajeval.bench.datasets import LabelledRun
from otel_trajeval.bench.scoring import Blame, Result
from otel_trajeval.cli.main import app
from otel_trajeval.guard.guard import Conversation
from otel_trajeval.ingest.dialects import SpanReader
from otel_trajeval.ingest.dialects.registry import ENTRY_POINT_GROUP
from otel_trajeval.judge import Rubric
from otel_trajeval.mining.rule_coverage import Coverage
from otel_trajeval.model import events
from otel_trajeval.model import span as names
from otel_trajeval.policy import Call
from otel_trajeval.policy.history import History
from otel_trajeval.policy.schema import PolicyFile
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.reports import runs_as_csv
from otel_trajeval.reports.calibration import Calibration
from otel_trajeval.reports.comparison import Comparison
from otel_trajeval.reports.summary import Summary
from otel_trajeval.settings import Settings
from otel_trajeval.signals import ProfileFile
from otel_trajeval.store import COLUMNS, Label
from otel_trajeval.testing.capture import Capture
from tests.support.command import json_lines, trajeval
from tests.support.paths import EXAMPLES, FIXTURES, ROOT
from tests.support.verdicts import issues_of

# Programs read these and do not make them, so their constructors are not promised.
VALUES = ("FailureStep", "Step", "Trajectory", "Verdict", "Violation")
# What a program is handed and cannot import, with the members that it may use. None stands for all.
HANDED = {
    "trajeval": (Capture, None),
    "run": (Conversation, None),
    "call": (Call, ("tool", "arguments")),
    "history": (History, ("result", "called", "state")),
    "source": (SpanReader, ("attributes", "messages", "history", "instructions", "call", "result")),
}
OUTPUTS = {
    "verdict": otel_trajeval.Verdict,
    "trajectory": otel_trajeval.Trajectory,
    "trajectory.events": events.Event,
    "report": Summary,
    "compare": Comparison,
    "calibrate": Calibration,
    "rules-check": Coverage,
    "bench": Result,
    "bench-runs.predictions": Blame,
}
FILES = {"setting": Settings, "policy": PolicyFile, "profile": ProfileFile, "rubric": Rubric}


@cache
def surface():
    return {*_exports(), *_data(), *_inspected(), *_commands(get_command(app), "trajeval"), *_telemetry(), *_entries()}


def _exports():
    for name in otel_trajeval.__all__:
        value = getattr(otel_trajeval, name)
        yield f"export {name}"
        if inspect.isfunction(value):
            yield from _signature(name, value)
            continue
        if name not in VALUES and inspect.isfunction(value.__init__):
            yield from _signature(name, value.__init__)
        if issubclass(value, Exception):
            yield f"python {name} is {value.__base__.__name__}"
        yield from _members(name, value)
    for name, (kind, promised) in HANDED.items():
        yield from _members(name, kind, promised)


def _members(owner, kind, promised=None):
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    own = {name for base in kind.__mro__ if base.__module__.startswith("otel_trajeval") for name in vars(base)}
    for name in promised or {name for name in own - fields if not name.startswith("_")}:
        member = getattr(kind, name)
        if inspect.isfunction(member):
            yield from _signature(f"{owner}.{name}", member)
        else:
            yield f"python {owner}.{name}"


def _signature(name, function):
    """One line for what must be given, and one for each thing that may be."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for position, each in enumerate(parameters, 1):
        if each.kind is each.VAR_KEYWORD:
            yield f"python {name}(**)"
        elif each.default is each.empty:
            required.append(f"{each.name}=" if each.kind is each.KEYWORD_ONLY else each.name)
        elif each.name != "unwrap":  # for the built-in dialects
            yield f"python {name}({each.name}=)" + (
                "" if each.kind is each.KEYWORD_ONLY else f" or in place {position}"
            )
    yield f"python {name}({', '.join(required)})"


def _data():
    for output, kind in OUTPUTS.items():
        yield from (f"field {output}.{field}" for field in _fields(kind))
    labelled = LabelledRun(otel_trajeval.Trajectory("run"), Label("run", failed=True))
    yield from (f"field bench-runs.labels.{field}" for field in labelled.label_fields())
    yield from (f"field bench-runs.labels.{field}" for field in _fields(Label) if field.startswith("category"))
    for file, model in FILES.items():
        yield from (f"{file} {key}" for key in _keys(model))
    yield from (f"column labels {name}" for name in COLUMNS)
    yield from (
        f"column report {name}" for name in runs_as_csv(issues_of([])).strip("\ufeff\r\n").replace('"', "").split(",")
    )


def _inspected():
    """What `inspect --prompt` adds to a trajectory's own fields."""
    trace = EXAMPLES / "refund_agent" / "trace.jsonl"
    [shown] = json_lines(trajeval("inspect", trace, "--prompt", "--format", "json", check=True).stdout)
    yield from (f"field trajectory.{key}" for key in shown)
    yield from (f"field trajectory.{part}.{key}" for part in ("prompt", "worst_case") for key in shown[part])


def _fields(kind):
    for name, hint in get_type_hints(kind).items():
        yield from (name + choice for choice in _choices(hint))
        for inner in filter(dataclasses.is_dataclass, _within(hint)):
            yield from (f"{name}.{field}" for field in _fields(inner))


def _keys(model):
    for name, field in model.model_fields.items():
        yield from (name + choice for choice in _choices(field.annotation))
        for inner in _within(field.annotation):
            if get_origin(inner) is None and inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from (f"{name}.{key}" for key in _keys(inner))


def _choices(hint):
    words = [word for inner in _within(hint) if get_origin(inner) is Literal for word in get_args(inner)]
    words += [word for inner in _within(hint) if isinstance(inner, EnumType) for word in inner]
    return ["", *(f" = {word}" for word in words)]


def _within(hint):
    yield hint
    for argument in get_args(hint):
        yield from _within(argument)


def _commands(command, path):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield " ".join(["command", path, *(each.metavar + "..." * (each.nargs < 0) for each in arguments)])
    hints = get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    for option in command.params:
        if option not in arguments:
            for flag in option.opts:
                yield from (f"command {path} {flag}{choice}" for choice in _choices(hints[option.name]))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _telemetry():
    for metric in vars(Metrics()).values():
        if hasattr(metric, "describe"):
            [family] = metric.describe()
            yield f"metric {family.name}{{{','.join(metric._labelnames)}}} {family.type}"
    written = (*vars(names).values(), events.APPROVAL, events.CANCELLATION, events.DECISION, events.STATE)
    yield from (f"span {name}" for name in written if isinstance(name, str) and name.startswith("trajeval."))


def _entries():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield f"entry-point {ENTRY_POINT_GROUP}"
    for group, entries in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
        yield from (f"entry-point {group} {name}" for name in entries)


if __name__ == "__main__":
    listed = FIXTURES / "surface.txt"
    routes = [line for line in listed.read_text(encoding="utf-8").splitlines() if line.startswith("route ")]
    listed.write_text("".join(f"{line}\n" for line in sorted([*surface(), *routes])), encoding="utf-8")
