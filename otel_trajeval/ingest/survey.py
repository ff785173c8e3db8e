"""The little that must be known about a span as it arrives. Attributes are only looked up by key."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from otel_trajeval.ingest.dialects import Kind, recognise
from otel_trajeval.ingest.payloads import first_of, label_of
from otel_trajeval.text.jsontext import digest
from otel_trajeval.traces.span import Attributes

AGENT_KINDS = ("model", "tool", "agent", "handoff")

_SESSION_KEYS = (
    "session.id",
    "gcp.vertex.agent.session_id",
    "traceloop.association.properties.session_id",
    "traceloop.association.properties.thread_id",
    "ai.telemetry.metadata.sessionId",
)
_RESPONSE_ID = re.compile(r'"id": ?"((?:chatcmpl|resp|msg)[-_][\w-]{1,200})"')
_REPLY = "llm.output_messages.0.message."


class Survey(NamedTuple):
    is_agent: bool = False
    """The span records an agent, a model call or a tool call."""
    conversation_id: str | None = None
    call_keys: tuple[str, ...] = ()
    """Two model spans that share a key and overlap in time record the same call."""


def survey(attributes: Attributes) -> Survey:
    kind = kind_of(attributes)
    keys = tuple(_call_keys(attributes)) if kind == "model" else ()
    return Survey(kind in AGENT_KINDS, conversation_of(attributes), keys)


def kind_of(attributes: Attributes) -> Kind | None:
    known = recognise(attributes)
    return known[0][1] if known else None


def conversation_of(attributes: Attributes) -> str | None:
    # pydantic-ai makes up an id for each run that is given none, so there any other id comes first.
    if "gen_ai.conversation.id" in attributes and "gen_ai.agent.call.id" in attributes:
        return label_of(first_of(attributes, *_SESSION_KEYS, "gen_ai.conversation.id"))
    return label_of(first_of(attributes, "gen_ai.conversation.id", *_SESSION_KEYS))


def response_ids(attributes: Attributes) -> list[str]:
    """The provider's ids for a reply. OpenInference has them only inside the raw response."""
    if given := label_of(first_of(attributes, "gen_ai.response.id", "ai.response.id")):
        # LangChain makes one up where the provider's is not at hand.
        return [] if given.startswith(("run-", "lc_run-")) else [given]
    response = attributes.get("output.value")
    return list(dict.fromkeys(_RESPONSE_ID.findall(response)))[:4] if isinstance(response, str) else []


def _call_keys(attributes: Attributes) -> Iterator[str]:
    yield from response_ids(attributes)
    # A streamed reply can come without its id, so what was said serves as well.
    if call_id := label_of(attributes.get(_REPLY + "tool_calls.0.tool_call.id")):
        yield call_id
    elif text := label_of(first_of(attributes, _REPLY + "content", _REPLY + "contents.0.message_content.text")):
        asked = [label_of(attributes.get(f"llm.input_messages.{index}.message.content")) or "" for index in (0, 1)]
        yield digest("\n".join((*asked, text)))[:32]
