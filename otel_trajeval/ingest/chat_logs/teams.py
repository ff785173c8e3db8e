"""The shared history of a team of agents, as Magentic-One and AutoGen's group chats write it. A message is a step."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from otel_trajeval.ingest.content.messages import parse_messages
from otel_trajeval.ingest.content.values import first_of, label_of, text_of
from otel_trajeval.ingest.steps.drafts import Draft
from otel_trajeval.ingest.steps.numbering import numbered
from otel_trajeval.model import Trajectory

_PROVIDER_ROLES = frozenset({"system", "developer", "user", "human", "assistant", "ai", "model", "tool", "function"})
_PEOPLE = frozenset({"human", "user", "customer", "user_proxy", "userproxy", "admin"})
_SPEAKER = re.compile(r"([^(]++)\((?:-> *+([^)]++)|[^)]*+)\)")
_TERMINAL = re.compile(r"(?i)terminal|executor")
_FAILED_EXIT = re.compile(r"exitcode: -?[1-9]|The script ran, then exited with Unix exit code: -?[1-9]")
_FINAL_ANSWER = re.compile(r"^FINAL ANSWER:.*", re.MULTILINE)


def is_team_log(log: Mapping[str, Any], items: Sequence[Any]) -> bool:
    """Its speakers are named in place of roles, or beside roles that only say whose turn it was."""
    messages = [item for item in items if isinstance(item, dict)]
    if not all(isinstance(item.get("content"), str | None) and _is_speech(item) for item in messages):
        return False
    if any(str(item.get("role", "user")).lower() not in _PROVIDER_ROLES for item in messages):
        return True
    return ("history" in log or "chat_history" in log) and all(item.get("name") for item in messages)


def read_team_log(log: Mapping[str, Any], items: Sequence[Any], *, id: str) -> Trajectory:
    drafts: list[Draft] = []
    prompts = _role_prompts(log.get("system_prompt"))
    addressed = None
    for index, item in enumerate(items, 1):
        # Reading it as a message drops private thinking.
        for message in parse_messages([item]):
            if message.role == "system":
                prompts.append(message.text)
                continue
            speaker = label_of(first_of(item, ("name", "role"))) or message.role
            drafts.append(_draft(speaker, message.text, index, drafts[-1] if drafts else None, addressed))
            addressed = drafts[-1].recipient or addressed
    asked = next((draft.output for draft in drafts if draft.type == "user"), "")
    task = asked or text_of(log.get("question")) or ""
    return Trajectory(
        id=id,
        steps=numbered(drafts),
        task=task,
        system="\n\n".join(filter(None, prompts)),
        final_output=_final_output(drafts),
        warnings=() if task else ("The task is unknown: no message has the role user or human.",),
        case_id=label_of(log.get("question_ID")),
    )


def _is_speech(item: Mapping[str, Any]) -> bool:
    return not (item.get("tool_calls") or item.get("function_call") or "call_id" in item or item.get("role") == "tool")


def _role_prompts(prompts: Any) -> list[str]:
    if isinstance(prompts, dict):
        return [f"{label_of(agent)}:\n{text_of(prompt)}" for agent, prompt in prompts.items() if prompt]
    return [text_of(prompts) or ""]


def _draft(speaker: str, text: str, index: int, previous: Draft | None, addressed: str | None) -> Draft:
    if speaker.strip().lower() in _PEOPLE:
        return Draft("user", "user", output=text, source_index=index)
    parts = _SPEAKER.fullmatch(speaker)
    agent, recipient = (parts[1].strip(), parts[2]) if parts else (speaker, None)
    name = agent if recipient else speaker
    draft = Draft("llm", name, output=text, agent=agent, recipient=recipient, source_index=index)
    if _TERMINAL.search(agent):
        # It runs code from the messages before it, and has no arguments of its own.
        draft.type, draft.input_lost, draft.failed = "tool", True, bool(_FAILED_EXIT.match(text))
        draft.requester = previous if previous and previous.type == "llm" else None
    elif agent == addressed:
        draft.type = "agent"
    return draft


def _final_output(drafts: Sequence[Draft]) -> str:
    """Magentic-One appends the team's answer to the last message, whoever wrote it."""
    if drafts and (answers := _FINAL_ANSWER.findall(drafts[-1].output)):
        return str(answers[-1])
    spoken = (draft.output for draft in reversed(drafts) if draft.type in ("llm", "agent"))
    return next((text for text in spoken if text.strip() not in ("", "TERMINATE")), "")
