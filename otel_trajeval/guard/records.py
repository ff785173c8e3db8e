"""Put approvals, decisions, cancellations and state on the current span, and tell every Guard of them."""

import logging
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from datetime import datetime
from functools import cache
from typing import Any, Literal

from opentelemetry import trace

from otel_trajeval.model import (
    APPROVAL,
    CANCELLATION,
    DECISION,
    STATE,
    Approval,
    Record,
    arguments_digest,
    attributes_for,
    plain,
)
from otel_trajeval.util.json import canonical

logger = logging.getLogger(__name__)

APPROVAL_SECONDS = 900

Listener = Callable[[Record], bool | None]
"""It returns True if it keeps the record for a run."""
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_listeners_lock = threading.Lock()


def listen(listener: Listener) -> None:
    """Call `listener` with each later record, for as long as the caller keeps a reference to it."""
    with _listeners_lock:
        _listeners.add(listener)


def record_approval(
    tool: str,
    arguments: Mapping[str, Any],
    *,
    approver: str,
    expires_at: datetime | float | None = None,
    key: str | bytes | None = None,
    approval_id: str | None = None,
    signature: str = "",
) -> None:
    """Approve one call of a tool with exactly these arguments.

    The approval goes on the current span as an event, and every Guard in this process hears of it.

    Args:
        tool: The tool's name.
        arguments: The arguments of the call that is approved.
        approver: Who approved it. The policy's `by` must match.
        expires_at: A time, or seconds since 1970. By default, 15 minutes from now.
        key: The policy's signing key, to sign the approval here.
        approval_id: Identifies the approval, so that recording it again does not renew it. By default, a new id.
        signature: For an approval that was signed elsewhere. Give its `approval_id` and `expires_at` too.

    Example:
        record_approval("issue_refund", {"order_id": "A-1042", "amount": 39.5}, approver="lead:kim")
    """
    if isinstance(expires_at, datetime):
        expires_at = expires_at.timestamp()
    expiry = int(time.time() + APPROVAL_SECONDS if expires_at is None else expires_at)
    scope = arguments_digest(plain(arguments))
    approval = Approval(approval_id or uuid.uuid4().hex, approver, tool, scope, expiry, signature)
    if key is not None:
        secret = key.encode() if isinstance(key, str) else key
        approval = replace(approval, signature=approval.signature_under(secret.strip()))
    _tell_guards(_emit(APPROVAL, asdict(approval)))


def record_decision(
    tool: str, arguments: Mapping[str, Any], result: Literal["allow", "deny"], *, rule: str = "", reason: str = ""
) -> None:
    """Record what your own middleware decided about a call. A Guard does this for itself.

    Args:
        tool: The tool's name.
        arguments: The call's arguments. Only their hash is recorded.
        result: "allow" or "deny". A denial is taken on trust, so record one only if the tool does not run.
        rule: The name of the rule that decided.
        reason: Why. It is written to the span as it is.

    Raises:
        ValueError: `result` is neither "allow" nor "deny".

    Example:
        record_decision("delete_account", {"id": 7}, "deny", rule="no_deletes")
    """
    if result not in ("allow", "deny"):
        raise ValueError(f"A decision is allow or deny, not {result!r}.")
    emit_decision(tool, arguments, result, rule=rule, reason=reason, time_ns=None)
    if not has_span():
        _warn_of_loss(DECISION)


def emit_decision(
    tool: str, arguments: Mapping[str, Any], result: str, *, rule: str = "", reason: str = "", time_ns: int | None
) -> None:
    scope = arguments_digest(plain(arguments))
    _emit(
        DECISION, {"tool": tool, "arguments_digest": scope, "result": result, "rule": rule, "reason": reason}, time_ns
    )


def record_cancellation(reason: str = "") -> None:
    """Record that the run was cancelled. From now on, a write is denied by a Guard and is a violation.

    Args:
        reason: Why. It is written to the span as it is.

    Example:
        record_cancellation("the user left")
    """
    # Guards hear first, so that no write which they allowed is later than the event.
    _tell_guards(Record(CANCELLATION, attributes_for(CANCELLATION, {"reason": reason}), time.time_ns()))
    _emit(CANCELLATION, {"reason": reason})


def record_state(state: Any) -> None:
    """Record a snapshot of the environment, for `end_states` and expressions. Take one after the last write.

    Args:
        state: Any JSON value.

    Example:
        record_state({"order": {"status": "refunded", "due": 0}})
    """
    _tell_guards(_emit(STATE, {"value": canonical(plain(state))}))


def current_span() -> trace.Span:
    """Return the span of the work in hand. OpenInference never makes LangChain's spans current, so it is asked too."""
    span = trace.get_current_span()
    langchain = sys.modules.get("openinference.instrumentation.langchain")
    if span.get_span_context().is_valid or not (langchain and "langchain_core.runnables.config" in sys.modules):
        return span
    try:
        is_traced = langchain.LangChainInstrumentor().is_instrumented_by_opentelemetry
        return (is_traced and langchain.get_current_span()) or span
    except AttributeError:  # a release without these names
        return span


def has_span() -> bool:
    return current_span().get_span_context().is_valid


def place() -> tuple[int, int]:
    """Return the current process and trace. Evaluation is sure to see together only the records of one place."""
    return os.getpid(), current_span().get_span_context().trace_id


def write(record: Record) -> None:
    current_span().add_event(record.name, record.attributes, record.time_ns)


def _emit(event: str, values: Mapping[str, Any], time_ns: int | None = None) -> Record:
    record = Record(event, attributes_for(event, values), time_ns or time.time_ns())
    write(record)
    return record


def _tell_guards(record: Record) -> None:
    with _listeners_lock:
        listeners = list(_listeners)
    kept = [listener(record) for listener in listeners]
    if not any(kept) and not has_span():
        _warn_of_loss(record.name)


@cache
def _warn_of_loss(event: str) -> None:
    logger.warning("a %s event was dropped, since no span is current. Record it inside the run's span", event)
