"""What a run said in the end."""

from collections.abc import Sequence

from otel_trajeval.ingest.content.values import mapping_of, text_of
from otel_trajeval.ingest.observations.observe import Observation
from otel_trajeval.ingest.steps.drafts import Draft

# smolagents' and pydantic-ai's.
_ANSWER_TOOLS = ("final_answer", "final_result")


def fold_answers(drafts: Sequence[Draft]) -> tuple[list[Draft], str]:
    """A tool that only delivers the answer is the model speaking. Gives the other steps, and the run's answer."""
    kept, answer = [], ""
    for draft in drafts:
        if draft.type != "tool" or draft.name not in _ANSWER_TOOLS or draft.failed:
            kept.append(draft)
            answer = answer if draft.depth or draft.type != "llm" else ""
            continue
        said = text_of(mapping_of(draft.input).get("answer")) or draft.input
        answer = answer if draft.depth else said
        if draft.requester:
            draft.requester.output = "\n".join(filter(None, (draft.requester.output, said)))
    return kept, answer


def final_output(drafts: Sequence[Draft], outer_agents: Sequence[Observation]) -> str:
    """The last outer reply, unless it only asked for a tool or was cut. Failing that, what the agent's span says."""
    speakers = [draft for draft in drafts if draft.type == "llm" or (draft.type == "agent" and draft.output)]
    depth = min((draft.depth for draft in speakers), default=0)
    last = next((draft for draft in reversed(speakers) if draft.depth == depth), None)
    said = last.output if last and all(request.answered for request in last.requests) else ""
    if said and last and not last.output_lost:
        return said
    stated = outer_agents[-1].content.outputs[-1:] if outer_agents else ()
    return next((message.text for message in stated if len(message.text) > len(said) and not message.calls), said)
