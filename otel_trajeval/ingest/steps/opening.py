"""Splits a run's first prompt into earlier turns, the user's request, and what has happened since."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from otel_trajeval.ingest.content.messages import Message
from otel_trajeval.ingest.dialects import recognise
from otel_trajeval.ingest.observations.observe import Observation, read_content
from otel_trajeval.ingest.observations.sources import Sources
from otel_trajeval.ingest.observations.tree import lineage
from otel_trajeval.ingest.steps.history import is_from_user
from otel_trajeval.ingest.survey import kind_of


@dataclass(frozen=True, slots=True)
class Opening:
    earlier: Sequence[Message] = ()
    asked: Sequence[Message] = ()
    since: Sequence[Message] = ()
    template: Sequence[Message] = ()
    """The prompt that a framework made of the user's words."""


def stated_requests(observations: Sequence[Observation], sources: Sources) -> list[Message]:
    """What the agents and the outermost chain around the first call say was asked, the outermost first."""
    first = next((seen for seen in observations if seen.kind == "model"), observations[0])
    around = lineage(first.branch)
    inputs = {seen.branch: seen.content.inputs for seen in observations if seen.kind == "agent"}
    if chain := next((branch for branch in around if kind_of(branch.span.attributes) == "wrapper"), None):
        inputs[chain] = read_content(sources.of(chain.span), recognise(chain.span.attributes))[0].inputs
    said = (message for branch in around for message in inputs.get(branch, ())[-1:])
    return [message for message in said if is_from_user(message) and message.text]


def split_opening(prompt: Sequence[Message], stated: Iterable[Message], *, cut: bool) -> Opening:
    """`stated` holds what the spans around the call say was asked, the outermost first."""
    end = next((position + 1 for position in range(len(prompt) - 1, -1, -1) if is_from_user(prompt[position])), 0)
    start = end
    while start and is_from_user(prompt[start - 1]):
        start -= 1
    earlier, asked, since = prompt[:start], prompt[start:end], prompt[end:]
    is_lost = cut or not any(message.text for message in asked)
    for message in stated:
        if any(message.text in said.text for said in asked):
            return (
                Opening(earlier, asked, since)
                if _is_whole(message, asked)
                else Opening(earlier, [message], since, asked)
            )
        if is_lost:
            # What survives of a cut prompt is its oldest part.
            return Opening([*earlier, *asked, *since] if cut and since else earlier, [message], () if cut else since)
    return Opening(earlier, asked, since)


def _is_whole(stated: Message, asked: Sequence[Message]) -> bool:
    """The prompt is the request itself, or the statement is too slight to stand for it, such as a bare id."""
    slight = stated.lost or (stated.text.isascii() and " " not in stated.text)
    return slight or any(said.text.strip() == stated.text.strip() for said in asked)
