"""Find the step where an AI agent's run went wrong, and write it into the same OpenTelemetry trace.

What is named here is public, and keeps working from release to release. The modules behind it are not.
Each name is imported on first use, since the package lives inside other people's applications.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_trajeval.errors import ConfigError, InputError, TrajevalError
    from otel_trajeval.guard.guard import Guard, PolicyDenied
    from otel_trajeval.guard.records import record_approval, record_cancellation, record_decision, record_state
    from otel_trajeval.ingest.dialects import Content, Dialect, register_dialect
    from otel_trajeval.model import FailureStep, Step, Trajectory, Verdict, Violation
    from otel_trajeval.policy import CannotCheck
    from otel_trajeval.policy.events import events_of
    from otel_trajeval.sdk.log_processor import TrajectoryLogProcessor
    from otel_trajeval.sdk.processor import TrajectoryProcessor

_HOMES = {
    "errors": ("ConfigError", "InputError", "TrajevalError"),
    "ingest.dialects": ("Content", "Dialect", "register_dialect"),
    "model": ("FailureStep", "Step", "Trajectory", "Verdict", "Violation"),
    "policy": ("CannotCheck",),
    "policy.events": ("events_of",),
    "guard.guard": ("Guard", "PolicyDenied"),
    "sdk.log_processor": ("TrajectoryLogProcessor",),
    "sdk.processor": ("TrajectoryProcessor",),
    "guard.records": ("record_approval", "record_cancellation", "record_decision", "record_state"),
}

__all__ = [
    "CannotCheck", "ConfigError", "Content", "Dialect", "FailureStep", "Guard", "InputError", "PolicyDenied",
    "Step", "Trajectory", "TrajectoryLogProcessor", "TrajectoryProcessor", "TrajevalError", "Verdict", "Violation",
    "events_of", "record_approval", "record_cancellation", "record_decision", "record_state", "register_dialect",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
