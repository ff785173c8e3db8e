"""One run of an agent as a sequence of steps, whatever recorded it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from otel_trajeval.model.frozen import frozen
from otel_trajeval.util.json import digest, dumps, fingerprint, leaves, parse_or_none

Category = Literal[
    "plan_adherence",
    "invented_information",
    "invalid_invocation",
    "misread_output",
    "intent_misalignment",
    "underspecified_intent",
    "unsupported_intent",
    "guardrail",
    "system_failure",
    "inconclusive",
    "policy_violation",
]
"""The kinds of failure: AgentRx's ten, so that results compare with public labels, and `policy_violation`."""
CATEGORIES: tuple[Category, ...] = get_args(Category)

ToolErrorClass = Literal[
    "unnecessary_call",
    "missing_call",
    "wrong_tool",
    "invalid_argument",
    "unsupported_argument",
    "wrong_order",
    "ignored_error",
    "repeated_call",
    "blocked_call",
]
"""The ways in which an agent can misuse a tool."""
TOOL_ERROR_CLASSES: tuple[ToolErrorClass, ...] = get_args(ToolErrorClass)


Status = Literal["ok", "warning", "error"]
Effect = Literal["read", "write"]
Coverage = Literal["full", "partial", "structure_only"]
StepType = Literal["user", "llm", "tool", "agent", "retrieval", "handoff", "guardrail"]

# The marks of Logfire, OpenInference, Sentry, Langfuse and the Collector's redaction processor, and their like.
_SCRUB_MARK = re.compile(
    r"\[Scrubbed due to .*\]|<fully masked[ a-z]*>|\*{4}|\[Filtered\]"
    r"|[\[<_]{1,2}(?:REDACTED|redacted|MASKED|masked|SCRUBBED)[\]>_]{1,2}"
)
_SCRUB_HINTS = ("Scrubbed", "SCRUBBED", "REDACTED", "redacted", "MASKED", "masked", "[Filtered]", "****")
_QUOTED_MARK_START = re.compile(r'"[\[<_*]')


@frozen
class Usage:
    """The tokens that a model call or a run used. `input_tokens` includes cached ones."""

    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class RuleMatch:
    """A rule of a profile that matched a step, with the text that it matched."""

    rule: str
    status: Status
    categories: tuple[Category, ...] = ()
    quote: str = ""


@frozen
class Step:
    """One thing that happened in a run: a user's message, a model call, a tool call, and so on.

    Attributes:
        step_id: Its number, from 1. Steps of earlier turns count backwards, the latest being -1.
        type: What kind of step it is.
        name: The tool, the model or the speaker.
        status: Whether the step went well, as the telemetry and the rule profiles see it.
        input: A tool's arguments as JSON. For a model call, only the text that no other step shows.
        output: A tool's result, a user's message or a model's words.
        span_id: Its own span, or else the model span that requested it or that first read it.
        retry_of: The id of the failed step that it repeats.
        source_index: Its position in a chat log, from 1, counting the system message. A tool call has the position of
            the message that requested it.
        trace_id: The trace of `span_id`.
        agent: The agent that acted.
        recipient: The agent that it addresses or hands over to.
        requested_by: The id of the model step that asked for this tool call.
        call_id: The id that the model gave this tool call.
        error: What the telemetry itself says went wrong.
        input_lost: Whether the input was cut, scrubbed or not captured. Nothing then follows from what it lacks.
        output_lost: The same, for the output.
        paused: Whether the call was requested and never ran, because it waits for a person or was denied. It has
            neither failed nor taken effect, and its output says why.
        depth: How many tool calls and sub-agents enclose it.
        start_ns: When it began, if it has a span of its own.
        end_ns: When it ended, likewise.
        usage: The tokens of a model call.
        effect: Whether a tool reads or writes. The rule profiles set it.
        matches: The rules of those profiles that matched.
        alias: Another name under which the tool was recorded, such as its MCP server's own. A policy may use either.

    Example:
        Step(3, "tool", "issue_refund", input='{"amount": 39.5}', output="Refunded.", requested_by=2)
    """

    step_id: int
    type: StepType
    name: str = ""
    status: Status = "ok"
    input: str = ""
    output: str = ""
    span_id: str | None = None
    retry_of: int | None = None
    source_index: int | None = None
    trace_id: str | None = None
    agent: str | None = None
    recipient: str | None = None
    requested_by: int | None = None
    call_id: str | None = None
    error: str | None = None
    input_lost: bool = False
    output_lost: bool = False
    paused: bool = False
    depth: int = 0
    start_ns: int | None = None
    end_ns: int | None = None
    usage: Usage | None = None
    effect: Effect | None = None
    matches: tuple[RuleMatch, ...] = ()
    alias: str | None = None


@frozen
class ToolDefinition:
    """A tool as it was described to the model."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    """The JSON Schema of its arguments."""
    annotations: Mapping[str, Any] = field(default_factory=dict)
    """MCP's hints, such as `readOnlyHint`."""


@dataclass(frozen=True, slots=True)
class Record:
    """A `trajeval.*` span event of the application's own: an approval, a decision, a cancellation or a state."""

    name: str
    attributes: Mapping[str, Any]
    time_ns: int | None = None
    span_id: str | None = None
    trace_id: str | None = None


@frozen
class Trajectory:
    """One run of an agent.

    Attributes:
        id: The run's id, which is its trace id in hex where it has one.
        steps: What happened, in order.
        conversation_id: The conversation or session that it belongs to.
        task: The user's request.
        system: The system prompt.
        final_output: The agent's answer.
        earlier_steps: Earlier turns of the conversation. They are evidence here, and were judged in their own runs.
        tools: The tools that the model was offered.
        records: The application's own events, such as approvals.
        usage: The tokens of all its model calls.
        warnings: What the telemetry lost, and what could not be read.
        coverage: Whether the content is whole, partly lost, or not captured at all.
        steps_lost: Whether whole steps may be missing, because spans were lost or something was not understood. Nothing
            then follows from a step's absence. Cut content alone does not set this.
        error: The error that ended the run, if it crashed.
        service: The name of the service that ran it.
        agent: The name of the agent.
        version: The version of the agent or the service.
        case_id: A name for the task, by which runs of two versions are paired.
        attributes: Short values from the resource and the outermost spans, such as `tenant.id`. They hold no messages.
        trace_id: The trace in which the verdict's summary goes.
        root_span_id: The span under which that summary goes.
        start_ns: When its first span began.
        end_ns: When its last span ended.
        redactions: How many values of each kind became placeholders. None while it holds the true values.
        clock_margins: For each span id whose clock was corrected, how many nanoseconds earlier it may have been.
        expected: What the run should have achieved, if that was stated.
        feedback: What its user said about it afterwards, if that was recorded.

    Example:
        run = Trajectory("run-1", steps=(Step(1, "user", output="Hi"), Step(2, "llm", output="Hello")), task="Hi")
        refunds = [step for step in run.tool_steps if step.name == "issue_refund"]
    """

    id: str
    steps: tuple[Step, ...] = ()
    conversation_id: str | None = None
    task: str = ""
    system: str = ""
    final_output: str = ""
    earlier_steps: tuple[Step, ...] = ()
    tools: tuple[ToolDefinition, ...] = ()
    records: tuple[Record, ...] = ()
    usage: Usage = Usage()
    warnings: tuple[str, ...] = ()
    coverage: Coverage = "full"
    steps_lost: bool = False
    error: str | None = None
    service: str | None = None
    agent: str | None = None
    version: str | None = None
    case_id: str | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)
    trace_id: str | None = None
    root_span_id: str | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    redactions: Mapping[str, int] | None = None
    clock_margins: Mapping[str, int] = field(default_factory=dict)
    expected: str = ""
    feedback: str = ""

    @property
    def context(self) -> str:
        """The earlier turns as a transcript."""
        return "\n".join(_transcript_line(step) for step in self.earlier_steps if step.input or step.output)

    @property
    def tool_steps(self) -> tuple[Step, ...]:
        """The run's tool calls, in order."""
        return tuple(step for step in self.steps if step.type == "tool")

    def step(self, step_id: int) -> Step | None:
        """Return this run's step with the id, or None. Steps of earlier turns are not among them."""
        return self.steps[step_id - 1] if 0 < step_id <= len(self.steps) else None


def is_scrubbed(text: str) -> bool:
    """Whether a text, or a string in its JSON, is the mark that a scrubber leaves in place of a value."""
    if _SCRUB_MARK.fullmatch(text.strip('"')):
        return True
    # An escape can hide the start of a mark.
    if not (("\\" in text or _QUOTED_MARK_START.search(text)) and any(map(text.__contains__, _SCRUB_HINTS))):
        return False
    return any(isinstance(leaf, str) and is_scrubbed(leaf) for _, leaf in leaves(parse_or_none(text)))


def _transcript_line(step: Step) -> str:
    if step.type == "tool":
        return f"tool {step.name}({step.input}): {step.output}"
    return f"{'assistant' if step.type == 'llm' else step.type}: {step.output}"


def fingerprints_of(run: Trajectory) -> dict[str, str]:
    """Hash the run's models, system prompt and tools, so that a report can tell which of them changed."""
    return {
        "model": fingerprint(sorted({step.name for step in run.steps if step.type == "llm"})),
        "prompt": fingerprint(run.system),
        "tools": fingerprint(sorted(run.tools, key=lambda tool: tool.name)),
    }


def content_fingerprint(run: Trajectory) -> str:
    """Hash what happened in a run. Marks are left out, so the hash is the same under any rules or policy."""
    steps = [(step.type, step.name, step.input, step.output, step.error, step.span_id) for step in run.steps]
    content = [run.task, run.system, run.context, run.final_output, run.service, run.version, steps]
    stated = [run.expected, run.feedback] if run.feedback else [run.expected] if run.expected else []
    return digest(dumps([*content, *stated]))[:16]
