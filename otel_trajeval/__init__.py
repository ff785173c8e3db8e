"""Find the step where an AI agent's run went wrong, and write it into the same OpenTelemetry trace.

The names here are public, and keep working from release to release. The modules behind them are private.
Each name is imported on first use, since the package lives inside other people's applications.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_trajeval.api import Evaluator, aevaluate, evaluate, evaluate_many, read_verdicts
    from otel_trajeval.errors import ConfigError, InputError, TrajevalError
    from otel_trajeval.guard import (
        Guard,
        PolicyDenied,
        record_approval,
        record_cancellation,
        record_decision,
        record_state,
    )
    from otel_trajeval.ingest.dialects import Content, Dialect, register_dialect
    from otel_trajeval.ingest.unread import Unread
    from otel_trajeval.model import FailureStep, Step, Trajectory, Verdict, Violation
    from otel_trajeval.policy import CannotCheck, events_of
    from otel_trajeval.processor.auto import TrajectoryLogProcessor
    from otel_trajeval.processor.processor import TrajectoryProcessor
    from otel_trajeval.testing.replay import replay_case

_HOMES = {
    "api": ("Evaluator", "aevaluate", "evaluate", "evaluate_many", "read_verdicts"),
    "errors": ("ConfigError", "InputError", "TrajevalError"),
    "guard": ("Guard", "PolicyDenied", "record_approval", "record_cancellation", "record_decision", "record_state"),
    "ingest.dialects": ("Content", "Dialect", "register_dialect"),
    "ingest.unread": ("Unread",),
    "model": ("FailureStep", "Step", "Trajectory", "Verdict", "Violation"),
    "policy": ("CannotCheck", "events_of"),
    "processor.auto": ("TrajectoryLogProcessor",),
    "processor.processor": ("TrajectoryProcessor",),
    "testing.replay": ("replay_case",),
}

__all__ = [
    "CannotCheck", "ConfigError", "Content", "Dialect", "Evaluator", "FailureStep", "Guard", "InputError",
    "PolicyDenied", "Step", "Trajectory", "TrajectoryLogProcessor", "TrajectoryProcessor", "TrajevalError", "Unread",
    "Verdict", "Violation", "aevaluate", "evaluate", "evaluate_many", "events_of", "read_verdicts", "record_approval",
    "record_cancellation", "record_decision", "record_state", "register_dialect", "replay_case",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
