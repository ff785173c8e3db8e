"""One run's spans as a Trajectory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from otel_trajeval.ingest.drafts import Draft, numbered
from otel_trajeval.ingest.duplicates import total_usage, without_duplicates
from otel_trajeval.ingest.facts import attributes_of, conversation_in, records_in, service_of, tools_in
from otel_trajeval.ingest.failures import ending_of
from otel_trajeval.ingest.history import is_from_user
from otel_trajeval.ingest.losses import with_losses
from otel_trajeval.ingest.messages import Message
from otel_trajeval.ingest.observations import Observation, observe, read_content
from otel_trajeval.ingest.payloads import label_of, mapping_of, text_of
from otel_trajeval.ingest.scopes import Scopes
from otel_trajeval.ingest.sources import Sources
from otel_trajeval.ingest.survey import kind_of
from otel_trajeval.ingest.tool_steps import mark_handoffs, pause
from otel_trajeval.ingest.tree import Branch
from otel_trajeval.ingest.weave import Woven, weave
from otel_trajeval.model import Trajectory
from otel_trajeval.traces.span import CloseReason, LogRecord

_ANSWER_TOOLS = ("final_answer", "final_result")
_TOOL_STOPS = ("tool_call", "tool-call", "tool_use", "function_call")
_STOP_KEYS = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")
_STOP_KEYS += ("gen_ai.completion.0.finish_reason", "anthropic.message.stop_reason")


def trajectory_of(
    branches: Sequence[Branch], logs: Iterable[LogRecord], close_reason: CloseReason
) -> Trajectory | None:
    """None where there is no agent, or only a lone model call whose run goes on in another trace."""
    spans = [branch.span for branch in branches]
    sources = Sources(spans, logs)
    observations = without_duplicates(observe(branches, sources))
    if not any(seen.kind in ("model", "tool", "agent", "handoff") for seen in observations):
        return None
    if _is_unfinished_lone_call(observations):
        return None
    scopes = Scopes(observations)
    members = set(branches)
    tops = [branch for branch in branches if branch.parent not in members]
    last_trace = tops[-1].span.trace_id
    root = next(top for top in tops if top.span.trace_id == last_trace)
    orphans = _orphans(tops, observations)
    is_framework = any(seen.kind != "model" for seen in observations)
    woven = weave(observations, scopes, _stated_requests(observations, sources), is_whole=is_framework and not orphans)
    paused = _paused(branches, last_trace)
    drafts, answer = _concluded(woven, paused)
    error = _crash(root, observations, scopes)
    main = next((seen for seen in observations if seen.kind != "retrieval"), observations[0])
    outermost = [*_lineage(main.branch)]
    attributes = attributes_of([branch.span for branch in outermost], [*(b.span for b in outermost), *spans])
    system = _system_prompt(woven)
    trajectory = Trajectory(
        id=last_trace,
        steps=numbered(drafts),
        conversation_id=conversation_in([*(branch.span for branch in outermost), *spans]),
        task=woven.task,
        system=system,
        final_output="" if error or paused else _final_output(drafts, answer, observations, scopes),
        earlier_steps=numbered(woven.earlier, -len(woven.earlier)),
        tools=tools_in(observations),
        records=records_in(spans),
        usage=total_usage(observations),
        error=error,
        service=service_of(main.span),
        agent=next((draft.agent for draft in drafts if draft.agent), main.agent),
        version=attributes.get("gen_ai.agent.version") or label_of(main.span.origin.resource.get("service.version")),
        case_id=attributes.get("trajeval.case.id"),
        attributes=attributes,
        trace_id=last_trace,
        root_span_id=root.span.span_id,
        start_ns=min(span.start_ns for span in spans),
        end_ns=max(span.end_ns for span in spans),
    )
    trajectory = with_losses(trajectory, observations, orphans=orphans, close_reason=close_reason)
    notes = ("The run paused to wait for a person. That is not an error.",) if paused else ()
    return replace(trajectory, warnings=trajectory.warnings + notes)


def _is_unfinished_lone_call(observations: Sequence[Observation]) -> bool:
    [call, *others] = observations
    if others or call.kind != "model" or call.ending.error or not _is_outermost(call):
        return False
    stop = " ".join(text_of(call.source.attributes.get(key)) or "" for key in _STOP_KEYS)
    asks = bool(call.reply and len(call.reply.calls) > len(call.reply.results))
    return asks or any(reason in stop for reason in _TOOL_STOPS)


def _is_outermost(call: Observation) -> bool:
    """No span of the application's own says that the call is a run. A second instrumentor's does not count."""
    return all(kind_of(branch.span.attributes) == "model" for branch in _lineage(call.branch))


def _lineage(branch: Branch | None) -> Iterator[Branch]:
    """A span and those around it, the outermost first."""
    branches = []
    while branch:
        branches.append(branch)
        branch = branch.parent
    return reversed(branches)


def _orphans(tops: Sequence[Branch], observations: Sequence[Observation]) -> int:
    """How many spans lack a local parent. One alone may be called from a service that does not mark its spans."""
    orphans = [top for top in tops if not top.parent and top.span.parent_id and not top.span.has_remote_parent]
    steps = {seen.branch for seen in observations if seen.kind != "agent"}
    is_entry = len(tops) == 1 and tops[0] not in steps
    return 0 if is_entry else len(orphans)


def _stated_requests(observations: Sequence[Observation], sources: Sources) -> list[Message]:
    first = next((seen for seen in observations if seen.kind == "model"), observations[0])
    agents = {seen.branch: seen for seen in observations if seen.kind == "agent"}
    requests = []
    wrapper_read = False
    for branch in _lineage(first.branch):
        inputs: Sequence[Message] = ()
        if branch in agents:
            inputs = agents[branch].content.inputs
        elif not wrapper_read and kind_of(branch.span.attributes) == "wrapper" and not requests:
            inputs, wrapper_read = read_content(sources.of(branch.span), "wrapper")[0].inputs, True
        requests += [message for message in inputs[-1:] if is_from_user(message) and message.text]
    return requests


def _paused(branches: Sequence[Branch], trace_id: str) -> bool:
    spans = [branch.span for branch in branches if branch.span.trace_id == trace_id]
    pauses = [span.start_ns for span in spans if ending_of(span).paused]
    last_reply = max((s.start_ns for s in spans if kind_of(s.attributes) == "model"), default=0) if pauses else 0
    return (bool(pauses) and max(pauses) >= last_reply) or '"__interrupt__"' in str(
        spans[0].attributes.get("output.value")
    )


def _concluded(woven: Woven, paused: bool) -> tuple[list[Draft], str]:
    """The steps, and the answer if a tool delivered it. Such a tool is the model speaking, and not a step."""
    drafts, answer = [], ""
    last_reply = next(reversed(woven.replies.values()), None)
    for draft in woven.steps:
        if draft.type == "tool" and draft.name in _ANSWER_TOOLS and not draft.failed:
            said = text_of(mapping_of(draft.input).get("answer")) or draft.input
            answer = answer if draft.depth else said
            if draft.requester:
                draft.requester.output = "\n".join(filter(None, (draft.requester.output, said)))
            continue
        if paused and draft.type == "tool" and draft.output_lost and draft.requester in (last_reply, None):
            pause(draft)
        drafts.append(draft)
    mark_handoffs(drafts)
    return drafts, answer


def _crash(root: Branch, observations: Sequence[Observation], scopes: Scopes) -> str | None:
    """The root's error, or else the last outer agent's, since a web server's span may hide it."""
    agents = [seen for seen in observations if seen.kind == "agent" and scopes.place_of(seen).scope is None]
    last = max(agents, key=lambda seen: seen.span.start_ns, default=None)
    is_orphan = root.span.parent_id and any(seen.branch is root and seen.kind != "agent" for seen in observations)
    return (last.ending.error if last else None) or (None if is_orphan else ending_of(root.span).error)


def _final_output(drafts: Sequence[Draft], answer: str, observations: Sequence[Observation], scopes: Scopes) -> str:
    speakers = [draft for draft in drafts if draft.type == "llm" or (draft.type == "agent" and draft.output)]
    depth = min((draft.depth for draft in speakers), default=0)
    last = next((draft for draft in reversed(speakers) if draft.depth == depth), None)
    said = last.output if last and all(request.answered for request in last.requests) else ""
    if answer or (said and last and not last.output_lost):
        return answer or said
    outer = [seen for seen in observations if seen.kind == "agent" and scopes.place_of(seen).scope is None]
    stated = outer[-1].content.outputs[-1:] if outer else ()
    return next((message.text for message in stated if len(message.text) > len(said) and not message.calls), said)


def _system_prompt(woven: Woven) -> str:
    """The instructions that governed most of the outer calls. Any others go to the first step that had them."""
    prompts = {draft: _instructions(seen) for seen, draft in woven.replies.items()}
    depth = min((draft.depth for draft, text in prompts.items() if text), default=0)
    counts = Counter(text for draft, text in reversed(prompts.items()) if text and draft.depth == depth)
    main = counts.most_common(1)[0][0] if counts else ""
    shown = {main, ""}
    for draft, text in prompts.items():
        if text not in shown and not main.startswith(text):
            shown.add(text)
            draft.input = "\n\n".join(filter(None, (f"Instructions: {text}", draft.input)))
    return main


def _instructions(seen: Observation) -> str:
    messages = (*seen.content.system, *(message for message in seen.content.inputs if message.role == "system"))
    return "\n\n".join(dict.fromkeys(message.text for message in messages if message.text))
