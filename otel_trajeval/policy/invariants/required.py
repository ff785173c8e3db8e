"""Calls that must have succeeded by the end."""

from otel_trajeval.policy.findings import Breach
from otel_trajeval.policy.history import History


def was_called(pattern: str, history: History) -> Breach | None:
    if history.called(pattern):
        return None
    return Breach(f"The run ended with no successful call of {pattern}.", "missing_call", "process")
