"""Read the prompts of a run's model calls.

Each prompt replays the history, so `PromptHistory` takes from it only what is new. `split_opening` finds the user's
request in the first prompt, and `take_system_prompt` finds the run's instructions.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from otel_trajeval.ingest.dialects import recognise
from otel_trajeval.ingest.drafts import Draft, OpenCalls, drafts_from
from otel_trajeval.ingest.duplicates import may_be_same_call
from otel_trajeval.ingest.messages import Message, is_from_user, joined
from otel_trajeval.ingest.operations import Operation, SpanReaders, read_content
from otel_trajeval.ingest.parts import ToolCall, ToolResult
from otel_trajeval.ingest.survey import kind_of
from otel_trajeval.ingest.tree import lineage

_MOST_COMPARED = 32
"""How many requests of one reply a call with an unknown id is compared with."""


@dataclass(slots=True)
class PromptDelta:
    """What a prompt adds to the run."""

    before: list[Draft] = field(default_factory=list)
    """Steps that no span recorded: the user's messages, and calls whose spans are missing."""
    input: list[str] = field(default_factory=list)
    """Text that the application put in the prompt."""


class PromptHistory:
    """Remembers the messages and steps of a run so far, to recognise them when a prompt repeats them."""

    def __init__(self) -> None:
        self.open_calls = OpenCalls()
        self._threads: dict[object, _Thread] = {}
        self._by_call_id: dict[str | None, Draft] = {}
        self._latest_by_name: dict[str, list[Draft]] = {}
        self._reused_ids: set[str | None] = set()
        self._said: dict[Draft, Message] = {}
        self._by_text: dict[str, Draft] = {}
        self._seen: set[tuple[Draft | None, Message]] = set()
        self._shown: set[str] = set()

    def replay(self, messages: Sequence[Message]) -> list[Draft]:
        """Make steps for messages that no span recorded."""
        drafts = drafts_from(_whole_replies(messages), self.open_calls)
        self._seen.update((None, message) for message in messages)
        for draft in drafts:
            self.note(draft)
        return drafts

    def note(self, draft: Draft) -> None:
        """Remember a step, so that it is recognised when a prompt repeats it."""
        if text := draft.output.strip():
            self._shown.add(text)
            if draft.type == "llm":
                self._by_text[text] = draft
        for request in draft.requests:
            self._latest_by_name[request.name] = draft.requests
            if request.call_id and self._by_call_id.setdefault(request.call_id, request) is not request:
                self._by_call_id[request.call_id] = request
                self._reused_ids.add(request.call_id)

    def add_reply(self, draft: Draft, message: Message | None) -> None:
        """Give a model step the words and tool calls of its reply, or those of them that it still lacks."""
        if message is None or self._said.get(draft) is message:
            return
        self._said[draft] = message
        if draft.output_lost and not message.lost:
            draft.output, draft.output_lost = message.text, False
        draft.output = draft.output or message.text
        unmatched, unknown = list(draft.requests), []
        for call in message.calls:
            if request := self._request_among(unmatched, call):
                unmatched.remove(request)
                self._complete(request, call)
            else:
                unknown.append(call)
        # A call that was cut may have lost its name, and a framework may respell the arguments.
        for request, call in zip(unmatched, unknown, strict=False):
            self._complete(request, call)
        self.open_calls.add([draft.request(call) for call in unknown[len(unmatched) :]])
        self.note(draft)
        for result in message.results:
            self._answer(result, PromptDelta())

    def _request_among(self, requests: Sequence[Draft], call: ToolCall) -> Draft | None:
        """Find the request that a replayed call repeats: by its id, or else by its name and arguments."""
        if call.id and (known := self._by_call_id.get(call.id)) in requests:
            return known
        alike = [request for request in requests[:_MOST_COMPARED] if may_be_same_call(_call_of(request), call)]
        return min(alike, key=lambda request: request.answered, default=None)

    def _complete(self, request: Draft, call: ToolCall) -> None:
        """Fill in a request from its replay, which may have another id: the Responses API has two for each call."""
        if call.id and call.id != request.call_id and call.id not in self._by_call_id:
            self._by_call_id[call.id] = request
            self.open_calls.add_id(call.id, request)
        request.call_id = request.call_id or call.id
        was_lost = request.input_lost
        if not call.cut and call.arguments is not None and (request.take_arguments(call) or was_lost):
            request.name, request.input_lost = call.name if was_lost else request.name, False

    def reply_to(self, message: Message) -> Draft | None:
        """Find the step that an assistant message repeats."""
        if message.role != "assistant":
            return None
        if message.calls and message.calls[0].id:
            call = message.calls[0]
            # A call that has had its result is not the one that comes back under a new id. That is a second call.
            waiting = (request for request in self._latest_by_name.get(call.name, ()) if not request.answered)
            request = self._by_call_id.get(call.id) or self._request_among(list(waiting), call)
            return request and request.requester
        return self._by_text.get(message.text.strip())

    def follow(
        self, scope: object, prompt: Sequence[Message], reply: Draft, *, start: int | None, resumes: bool
    ) -> PromptDelta:
        """Read a model call's prompt, and return what it adds to the run.

        Args:
            scope: The agent or tool that made the call. Each has its own history.
            prompt: The call's messages, without the system prompt.
            reply: The call's step.
            start: How many messages of the prompt were read already, if this is the run's first prompt.
            resumes: Whether the call continues earlier ones without having to replay them.
        """
        thread = self._threads.get(scope)
        if prompt or thread is None:
            self._threads[scope] = _Thread(prompt, reply)
        if start is not None:
            return self._read(prompt[start:], None, continues=True)
        if thread and thread.prompt and prompt[: len(thread.prompt)] == thread.prompt:
            fresh = prompt[len(thread.prompt) :]
            if fresh or not resumes or thread.reply.failed:
                return self._read(fresh, thread.reply, continues=bool(fresh) and fresh[0].role != "user")
        return self._read_rewritten(prompt, resumes)

    def _read_rewritten(self, prompt: Sequence[Message], resumes: bool) -> PromptDelta:
        """Read a prompt that does not extend the one before it, from the last reply that is known.

        Such a prompt belongs to another thread, or its history was trimmed, cut or left with the provider.
        """
        anchor, start = None, 0
        for position in range(len(prompt) - 1, -1, -1):
            if anchor := self.reply_to(prompt[position]):
                start = position
                break
        self._recover_results(prompt[:start])
        while start and prompt[start - 1].role == "assistant":
            start -= 1
        stateless = resumes and anchor is None and not any(message.role == "assistant" for message in prompt)
        fresh = [m for m in prompt[start:] if stateless or (anchor, m) not in self._seen]
        self._seen.update((anchor, message) for message in fresh)
        return self._read(fresh, anchor, continues=anchor is not None or stateless)

    def _recover_results(self, messages: Sequence[Message]) -> None:
        """Answer the calls whose results appear only in the part of a prompt that is otherwise skipped."""
        for message in messages:
            for result in message.results:
                request = self._by_call_id.get(result.id)
                if request and not request.answered and result.id not in self._reused_ids:
                    request.answer(result)

    def _read(self, fresh: Sequence[Message], previous: Draft | None, *, continues: bool) -> PromptDelta:
        """Read new messages. `continues` says that they carry the conversation on, and so become steps."""
        delta, replied = PromptDelta(), previous
        answered = {self._by_call_id.get(result.id) for message in fresh for result in message.results}
        for message in _whole_replies(fresh):
            if message.role == "assistant":
                self._read_reply(message, previous, delta, continues)
                previous, replied = None, self.reply_to(message)
                continue
            for result in message.results:
                if replied and result.id and result.id not in self._by_call_id:
                    self._adopt(result, [request for request in replied.requests if request not in answered])
                self._answer(result, delta)
            if message.role == "user" and message.text and not self._is_cut_repeat(message):
                if continues and not message.text.startswith("Observation:"):
                    delta.before += self.replay([Message("user", message.text, lost=message.lost)])
                else:
                    self._quote(message.text, delta)
            self._seen.add((None, message))
        return delta

    def _adopt(self, result: ToolResult, requests: Sequence[Draft]) -> None:
        """Take a result's unknown id for that of a call of the reply before it, if nothing else answers that call."""
        for request in requests:
            if result.id and not request.answered and result.name in (None, request.name):
                self._by_call_id[result.id] = request
                self.open_calls.add_id(result.id, request)
                return

    def _read_reply(self, message: Message, previous: Draft | None, delta: PromptDelta, continues: bool) -> None:
        self._seen.add((None, message))
        known = self.reply_to(message)
        if known is None and previous and not _conflict(previous, message):
            known = previous
        if known:
            self.add_reply(known, message if known.output_lost or message.calls else None)
        elif message.calls and continues:
            delta.before += self.replay([message])
        elif not message.lost:
            self._quote(message.text, delta)

    def _answer(self, result: ToolResult, delta: PromptDelta) -> None:
        if request := self.open_calls.take(result):
            request.answer(result)
        elif result.id and result.id not in self._by_call_id:
            request = self._by_call_id[result.id] = Draft("tool", result.name or "", input_lost=True, call_id=result.id)
            request.answer(result)
            delta.before.append(request)
        elif not result.id and result.text:
            self._quote(result.text, delta)

    def _is_cut_repeat(self, message: Message) -> bool:
        return message.lost and bool(self._shown)

    def _quote(self, text: str, delta: PromptDelta) -> None:
        """Add text to the model step's input, unless some step shows it already."""
        if text.strip() and text.strip() not in self._shown:
            self._shown.add(text.strip())
            delta.input.append(text)


@dataclass(slots=True)
class _Thread:
    """The latest prompt within one agent or tool, and the step that replied to it."""

    prompt: Sequence[Message]
    reply: Draft


def _call_of(request: Draft) -> ToolCall:
    return ToolCall(request.name, request.input, request.call_id, request.input_lost)


def _whole_replies(messages: Sequence[Message]) -> Sequence[Message]:
    """Join consecutive assistant messages, because the Responses API spreads one reply over several."""
    groups: list[list[Message]] = []
    in_reply = False
    for message in messages:
        was_in_reply, in_reply = in_reply, message.role == "assistant" and not message.results
        if was_in_reply and in_reply:
            groups[-1].append(message)
        else:
            groups.append([message])
    return messages if len(groups) == len(messages) else list(filter(None, map(joined, groups)))


def _conflict(draft: Draft, message: Message) -> bool:
    """Whether a message cannot be this step's reply, because the step failed or asked for another call."""
    ours, theirs = (
        (draft.requests[0].call_id if draft.requests else None),
        (message.calls[0].id if message.calls else None),
    )
    return draft.failed or bool(ours and theirs and ours != theirs)


def stated_requests(operations: Sequence[Operation], readers: SpanReaders) -> list[Message]:
    """Collect the user's request as the agents and the outermost chain record it, the outermost first."""
    first = next((operation for operation in operations if operation.kind == "model"), operations[0])
    around = lineage(first.node)
    inputs = {operation.node: operation.content.inputs for operation in operations if operation.kind == "agent"}
    if chain := next((node for node in around if kind_of(node.span.attributes) == "wrapper"), None):
        inputs[chain] = read_content(readers.of(chain.span), recognise(chain.span.attributes)).inputs
    said = (message for node in around for message in inputs.get(node, ())[-1:])
    return [message for message in said if is_from_user(message) and message.text]


@dataclass(frozen=True, slots=True)
class Opening:
    """A run's first prompt, split at the user's request."""

    earlier: Sequence[Message] = ()
    """The earlier turns of the conversation."""
    asked: Sequence[Message] = ()
    since: Sequence[Message] = ()
    """What has happened since the request."""
    template: Sequence[Message] = ()
    """The prompt that a framework made of the user's words."""


def split_opening(prompt: Sequence[Message], stated: Iterable[Message], *, cut: bool) -> Opening:
    """Split a run's first prompt into earlier turns, the user's request, and what has happened since.

    `stated` comes from `stated_requests`. It supplies the request where the prompt was cut or is a template.
    """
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
    """Whether to take the prompt as the request: the two are equal, or the stated one is cut or is a bare id."""
    slight = stated.lost or (stated.text.isascii() and " " not in stated.text)
    return slight or any(said.text.strip() == stated.text.strip() for said in asked)


def take_system_prompt(replies: Mapping[Operation, Draft]) -> str:
    """Return the instructions that most of the outer model calls were given.

    Any other instructions are added to the input of the first step that had them.
    """
    prompts = {draft: text for operation, draft in replies.items() if (text := _instructions(operation))}
    if len(distinct := set(prompts.values())) <= 1:
        return "".join(distinct)
    depth = min(draft.depth for draft in prompts)
    [(main, _)] = Counter(text for draft, text in reversed(prompts.items()) if draft.depth == depth).most_common(1)
    shown = {main}
    for draft, text in prompts.items():
        if text not in shown and not main.startswith(text):
            shown.add(text)
            draft.input = "\n\n".join(filter(None, (f"Instructions: {text}", draft.input)))
    return main


def _instructions(operation: Operation) -> str:
    messages = [
        *operation.content.system,
        *[message for message in operation.content.inputs if message.role == "system"],
    ]
    return "\n\n".join(dict.fromkeys(message.text for message in messages if message.text))
