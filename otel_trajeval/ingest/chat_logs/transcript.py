"""A list of messages as one run, judged whole."""

from collections.abc import Iterable, Sequence
from typing import Any

from otel_trajeval.ingest.content.definitions import parse_tools
from otel_trajeval.ingest.content.messages import Message
from otel_trajeval.ingest.runs.losses import unanswered_warnings
from otel_trajeval.ingest.steps.drafts import OpenCalls, drafts_from
from otel_trajeval.ingest.steps.numbering import numbered
from otel_trajeval.model import ToolDefinition, Trajectory
from otel_trajeval.text.safe import well_formed


def trajectory_from_messages(
    messages: Sequence[Message], *, id: str, system: str = "", tools: Iterable[Any] = ()
) -> Trajectory:
    """The first user message is the task, and the model's last words are the final output.

    `tools` holds ToolDefinitions, or definitions as a provider spells them.
    """
    steps = numbered(drafts_from(messages, OpenCalls()))
    prompts = [well_formed(system), *(message.text for message in messages if message.role == "system")]
    offered = list(tools)
    return Trajectory(
        id=well_formed(id),
        steps=steps,
        task=next((step.output for step in steps if step.type == "user" and step.output), ""),
        system="\n\n".join(dict.fromkeys(filter(None, prompts))),
        final_output=next((step.output for step in reversed(steps) if step.type == "llm" and step.output), ""),
        tools=(*(tool for tool in offered if isinstance(tool, ToolDefinition)), *parse_tools(offered)),
        warnings=tuple(unanswered_warnings(steps)),
    )
