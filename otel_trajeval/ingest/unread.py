"""How reading fails closed: any reader reports what it did not understand, and the run says so.

A reader of parts or messages puts an `Unread` in `Message.unread`, and a dialect puts one in `Content.unread`. A reader
that makes the run itself calls `with_unread`. Content that was lost from a call that was read is another matter: it is
marked on that call, and leaves unchecked only the rules that need it.

Logs are full of bookkeeping that may be skipped. What has the shape of a tool call or a result, or is named like one,
may not, and `looks_like_work` tells the two apart.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from otel_trajeval.ingest.values import first_of, label_of, mapping_of, objects_in
from otel_trajeval.model import Step, Trajectory, is_scrubbed
from otel_trajeval.util.text import one_line, well_formed

_NAME_KEYS = ("name", "toolName", "tool_name", "tool", "function_name", "function", "action")
ARGUMENT_KEYS = (
    *("arguments", "input", "args", "parameters", "params"),
    *("tool_input", "tool_args", "tool_kwargs", "action_input"),
)
CALL_ID_KEYS = ("call_id", "callId", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORK_WORDS = frozenset(
    {"tool", "function", "call", "invocation", "invoke", "action", "observation", "mcp"}
    | {"command", "cmd", "shell", "bash", "exec", "execute", "execution", "executable"}
)
# With one of these, a key names a setting or a label, and not something that happened.
_SETTING_WORDS = frozenset({"available", "allowed", "choice", "config", "definition", "expected", "suggested", "usage"})
# These give a block away under any key.
_WORK_TYPES = ("tool_use", "tool_call", "tool-call", "function_call", "tool_result", "tool-result")
_OFFERS = ("tools", "functions")
_MOST_KEYS_NAMED = 4
_MOST_NAMED = 5
_LONGEST_NAME = 120


class Unread(NamedTuple):
    """Something that looked like an agent's work and was not understood.

    Attributes:
        what: A noun phrase that names it by its type or its keys. It goes into a warning, so it quotes no content.
        may_be_call: Whether it may be or hold a tool call. The run then cannot end as `pass` or `no_findings`.

    Example:
        Content(unread=[Unread("the attribute acme.actions")])
    """

    what: str
    may_be_call: bool = True


def with_unread(run: Trajectory, unread: Iterable[Unread]) -> Trajectory:
    """Make a run `partial` for what was not read, with a warning that names it. Without any, the run is unchanged."""
    found = list(dict.fromkeys(unread))
    if not found:
        return run
    calls = [each.what for each in found if each.may_be_call]
    others = [each.what for each in found if each.what not in calls]
    warnings = [f"Could not read {_named(calls)}, so a tool call may be missing."] if calls else []
    warnings += [f"Could not read {_named(others)}."] if others else []
    return replace(
        run, warnings=(*run.warnings, *warnings), coverage="partial", steps_lost=run.steps_lost or bool(calls)
    )


def unread_in_steps(steps: Iterable[Step]) -> Iterator[Unread]:
    """Report the tool calls whose names are unknown, and the values that were scrubbed before they were exported."""
    for step in steps:
        if step.type == "tool" and (not step.name or is_scrubbed(step.name)):
            yield Unread(f"the name of the tool at step {step.step_id}")
        if (step.input_lost and is_scrubbed(step.input)) or (step.output_lost and is_scrubbed(step.output)):
            yield Unread(f"a scrubbed value at step {step.step_id}", may_be_call=False)


def _named(names: list[str]) -> str:
    shown = [one_line(well_formed(name), _LONGEST_NAME) for name in names[:_MOST_NAMED]]
    if len(names) > _MOST_NAMED:
        shown.append(f"{len(names) - _MOST_NAMED} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def names_work(label: str) -> bool:
    """Whether a type, a role or a key has a word such as "tool", "call" or "command" in it."""
    words = {word.lower().removesuffix("s") for word in _WORD.findall(label)}
    return label not in _OFFERS and not words.isdisjoint(_WORK_WORDS) and words.isdisjoint(_SETTING_WORDS)


def looks_like_work(value: Any) -> bool:
    """Whether a value holds, at any depth, something that is shaped or typed like a tool call or its result."""
    return any(_is_work(fields) for _, fields in objects_in(value))


def _is_work(fields: Mapping[str, Any]) -> bool:
    has_arguments = any(isinstance(fields.get(key), Mapping) for key in ("arguments", "args", "input"))
    if has_arguments or called_name(fields) or first_of(fields, CALL_ID_KEYS):
        return True
    return names_work(label_of(fields.get("type")) or "") or any(value in _WORK_TYPES for value in fields.values())


def unknown_record(record: Any, noun: str = "a record") -> tuple[Unread, ...]:
    """Report a record that a reader does not know, unless it is only bookkeeping.

    Example:
        messages.append(Message("tool", unread=unknown_record(line)))
    """
    is_work = looks_like_work(record) or (isinstance(record, Mapping) and any(unknown_keys(record, (), ())))
    return (Unread(described(record, noun)),) if is_work else ()


def unknown_keys(fields: Mapping[str, Any], known: Collection[str], calls: Collection[str]) -> Iterator[Unread]:
    """Report each key, other than the `known` ones, that may hold a call.

    `calls` names the calls that were read from the same object. Frameworks often keep a second copy of those.
    """
    for key, value in fields.items():
        if key in known or not value or not isinstance(value, (str, list, tuple, Mapping)):
            continue
        is_named_so = names_work(str(key)) or key in ("arguments", "args")
        if called_names(value).difference(calls) or (is_named_so and not calls):
            yield Unread(f"the key {key!r}")


def called_names(value: Any) -> set[str]:
    """Return the name in everything, at any depth of a value, that is shaped like a call."""
    return {name for _, fields in objects_in(value) if (name := called_name(fields))}


def described(value: Any, noun: str) -> str:
    """Name something by its type or its keys, without its content."""
    if not isinstance(value, Mapping):
        return f"{noun} that is not an object"
    if kind := label_of(value.get("type")):
        return f"{noun} of type {kind!r}"
    keys = [str(key) for key, inner in value.items() if inner is not None][:_MOST_KEYS_NAMED]
    return f"{noun} with the key{'s' * (len(keys) > 1)} {', '.join(keys)}"


def called_name(fields: Mapping[str, Any]) -> str | None:
    """Return the tool's name, if an object has a name and arguments. A tool's definition has them too."""
    if "parameters" in fields and ("description" in fields or mapping_of(fields["parameters"]).get("type") == "object"):
        return None
    name = next((name for key in _NAME_KEYS if isinstance(name := fields.get(key), str)), None)
    return name if first_of(fields, ARGUMENT_KEYS) is not None else None
