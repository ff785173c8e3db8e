"""Adding a rule to a policy file that a person keeps.

The file only gains text, so its comments and layout stay. It only gains rules with new names, so none is loosened, and
a violation's name says which addition it broke.
"""

import json
import os
import re
import shutil
from dataclasses import dataclass
from difflib import unified_diff
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from otel_trajeval.errors import ConfigError
from otel_trajeval.model import Trajectory
from otel_trajeval.policy import Policy, PolicyChecker, PolicyFile, parse_policy
from otel_trajeval.util.text import printable
from otel_trajeval.util.yaml import YamlFile

MAX_RULE_CHARACTERS = 4000
# The keys that can only forbid more. The others load code, read a file, change how a rule is read, or are no rules.
RUN_KEYS = ("tools", "required", "conditions", "allowed", "max_depth", "tenant", "citations")
TOOL_KEYS = (
    *("forbidden", "after", "arguments", "conditions", "grounded"),
    *("confirmation", "approval", "idempotent", "idempotency_key"),
)
_LINE_END = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class NewRule:
    """A valid piece of a policy that loads no code and reads no file."""

    data: dict[str, Any]
    document: PolicyFile

    @classmethod
    def parse(cls, text: str) -> "NewRule":
        """Read an untrusted rule. Raises ConfigError."""
        file = YamlFile.of(Path("the rule"), text.encode())
        try:
            as_json = json.dumps(file.data, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError):
            raise file.error(
                (), "it holds a date, or another value that JSON lacks. Write it as text, in quotes."
            ) from None
        if max(len(text), len(as_json)) > MAX_RULE_CHARACTERS:
            raise file.error((), f"it is longer than {MAX_RULE_CHARACTERS:,} characters. Shorten it.")
        document = parse_policy(file)
        unfit: list[tuple[str, ...]] = [(key,) for key in document.model_fields_set - {*RUN_KEYS}]
        for tool, rules in document.tools.items():
            unfit += [("tools", tool, key) for key in rules.model_fields_set - {*TOOL_KEYS}]
        if unfit:
            raise file.error(min(unfit), f"{'.'.join(min(unfit))} cannot be proposed. Use only the listed keys.")
        # Going through JSON leaves no anchor.
        rule = cls(json.loads(as_json), document)
        if not rule.names:
            raise file.error((), "it forbids nothing. Add a rule.")
        if printable(as_json) != as_json:
            raise file.error((), "it holds characters that a reader would not see. Remove them.")
        return rule

    @property
    def names(self) -> tuple[str, ...]:
        return violation_names(self.document)

    @property
    def text(self) -> str:
        """The rule as we write it, with none of the comments or layout that it came in."""
        return _as_yaml(self.data)


def violation_names(document: PolicyFile) -> tuple[str, ...]:
    """List the names under which a policy's own rules are reported."""
    unloaded = {key: rules.model_copy(update={"python": ()}) for key, rules in document.tools.items()}
    on_calls = PolicyChecker(Policy(PolicyFile.model_construct(tools=unloaded), ""), Trajectory("")).rule_names()
    on_runs = document.model_copy(update={"tools": {}}).rule_names(None)
    return tuple(name for name in (*on_calls, *on_runs) if name != "cancellation")


@dataclass(frozen=True)
class PolicyText:
    """A policy file's exact text, and what it says. One that does not exist is empty."""

    path: Path
    text: str
    encoding: str
    file: YamlFile
    document: PolicyFile

    @classmethod
    def read(cls, path: Path) -> "PolicyText":
        """Read the file, without importing its Python checks. Raises ConfigError."""
        if path.exists():
            YamlFile.read(path)  # It refuses what is unreadable or too large.
        elif not path.parent.is_dir():
            raise ConfigError(f"{path}: no such folder. Check the path.")
        return cls._of(path, path.read_bytes() if path.exists() else b"")

    @classmethod
    def _of(cls, path: Path, content: bytes) -> "PolicyText":
        file = YamlFile.of(path, content)
        encoding = str(yaml.SafeLoader(content).encoding)
        return cls(path, content.decode(encoding), encoding, file, parse_policy(file))

    def with_rule(self, rule: NewRule) -> "PolicyText":
        """Return the policy with the rule added. Raises ConfigError if that would change what it already says."""
        if taken := sorted({*rule.names} & {*violation_names(self.document)}):
            raise ConfigError(f"the policy already has a rule named {taken[0]}. Write a condition with a new name.")
        expected = _merged(self.file.data, rule.data)
        parse_policy(YamlFile(self.path, expected, None))
        try:
            edited = self._of(self.path, _inserted(self.text, rule.data).encode(self.encoding))
        except (ConfigError, yaml.YAMLError):
            edited = self
        if edited.file.data != expected:
            raise ConfigError(
                f"{self.path}: other entries would change with the rule, as when they share a YAML anchor. "
                f"Add it by hand: {_as_yaml(rule.data, flow=True)}"
            )
        return edited

    def diff_to(self, edited: "PolicyText") -> str:
        before, after = (printable(_LINE_END.sub("\n", each.text)).splitlines() for each in (self, edited))
        name = printable(str(self.path))
        return "".join(f"{line}\n" for line in unified_diff(before, after, name, name, lineterm=""))

    def save(self) -> None:
        """Replace the file in one step, keeping its permissions and any link to it. Raises ConfigError."""
        target = self.path.resolve()
        if target.exists() and not os.access(target, os.W_OK):
            raise ConfigError(f"{self.path}: it is read-only. Make it writable, and accept the rule again.")
        try:
            with TemporaryDirectory(dir=target.parent) as folder:
                draft = Path(folder, target.name)
                draft.write_bytes(self.text.encode(self.encoding))
                if target.exists():
                    shutil.copymode(target, draft)
                draft.replace(target)
        except OSError as error:
            raise ConfigError(f"{self.path}: cannot write it: {error.strerror}. Check its folder.") from None


def _merged(old: dict[str, Any], new: dict[str, Any], place: tuple[str, ...] = ()) -> dict[str, Any]:
    """Join two policies. Only a collection of separate rules may be in both."""
    merged = dict(old)
    for key, value in new.items():
        match (*place, key):
            case _ if key not in old:
                merged[key] = value
            case ("required",):
                merged[key] = [*old[key], *value]
            case ("tools" | "conditions",) | ("tools", _) | ("tools", _, "arguments" | "conditions"):
                merged[key] = _merged(old[key], value, (*place, key))
            case taken:
                raise ConfigError(f"the policy already sets {'.'.join(taken)}. Write a condition with a new name.")
    return merged


def _inserted(text: str, new: dict[str, Any], place: tuple[str, ...] = ()) -> str:
    """Write each key of `new` into the mapping at `place`."""
    for key, value in new.items():
        parent = yaml.compose(text, yaml.SafeLoader)
        for part in place:
            parent = _child(parent, part)
        if (node := _child(parent, key)) is None:
            text = _appended(text, parent, {key: value})
        elif isinstance(value, dict):
            text = _inserted(text, value, (*place, key))
        elif value:
            text = _appended(text, node, value)
    return text


def _child(node: yaml.Node | None, key: str) -> Any:
    return next((value for name, value in (node.value if node else ()) if name.value == key), None)


def _appended(text: str, node: Any, items: dict[str, Any] | list[Any]) -> str:
    """Write more items after the last of a mapping or a list, in its style. With no node, they end the text."""
    newline = used[0] if (used := _LINE_END.search(text)) else "\n"
    end, indent = len(text), 0
    if node is not None:
        # A block's own end is where the next key starts, below that key's comments.
        start, limit = node.start_mark.index, node.end_mark.index - bool(node.flow_style)
        tokens = yaml.scan(text, yaml.SafeLoader)
        inside = [token for token in tokens if start <= token.start_mark.index < token.end_mark.index <= limit]
        end = inside[-1].end_mark.index
        if node.flow_style:
            comma = ", " if len(inside) > 1 and not isinstance(inside[-1], yaml.FlowEntryToken) else ""
            added = json.dumps(items, ensure_ascii=False) if _is_json(text) else _as_yaml(items, flow=True)
            return text[:end] + comma + added.strip()[1:-1] + text[end:]
        dashes = (token for token in inside if isinstance(token, yaml.BlockEntryToken))
        first = next(dashes) if isinstance(items, list) else node.value[0][0]
        indent = first.start_mark.column
        end = line_end.end() if (line_end := _LINE_END.search(text, end - 1)) else len(text)
    if isinstance(items, list):
        lines = [f"- {_as_yaml([item]).strip()[1:-1]}" for item in items]
    else:
        lines = _as_yaml(items).splitlines()
    opening = newline if text[:end].lstrip("\ufeff") and text[end - 1] not in "\r\n" else ""
    return text[:end] + opening + "".join(" " * indent + line + newline for line in lines) + text[end:]


def _is_json(text: str) -> bool:
    """Whether a policy is written as JSON, which other programs may need it to stay."""
    try:
        json.loads(text.lstrip("\ufeff"))
    except ValueError:
        return False
    return True


class _Dumper(yaml.SafeDumper):
    """Writes as the manual does: lists on one line, and expressions in double quotes."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str) and any(mark in data for mark in "'`\n"):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        return super().represent_data(data)


def _as_yaml(data: Any, *, flow: bool = False) -> str:
    return yaml.dump(data, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=inf)
