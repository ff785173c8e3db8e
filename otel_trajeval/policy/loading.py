"""Reading a policy file, and refusing any that could not be enforced."""

import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from types import ModuleType
from typing import Any

from otel_trajeval.policy.call_checks import prerequisites
from otel_trajeval.policy.calls import alternatives, is_name, matches
from otel_trajeval.policy.functions import CheckModules, TimeLimited, resolve_late
from otel_trajeval.policy.schema import Policy, PolicyFile
from otel_trajeval.policy.spelling import is_near_miss
from otel_trajeval.util.json import digest, fingerprint
from otel_trajeval.util.text import one_line
from otel_trajeval.util.yaml import Location, YamlFile

logger = logging.getLogger(__name__)

_JSON_LITERAL = re.compile(r"true|false|null|~|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class PolicySource:
    """All that a policy is built from. It can be pickled, and another process then needs none of the files."""

    file: YamlFile
    signing_key: bytes | None = field(repr=False)
    code: CheckModules = field(default_factory=CheckModules, repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "PolicySource":
        file = YamlFile.read(Path(path))
        if file.root is None:
            raise file.error((), "the policy is empty, so it would allow everything. Add a rule, or name no policy.")
        document = parse_policy(file)
        _check_against_allowed(file, document)
        return cls(file, _signing_key(file, document))

    def build(self) -> Policy:
        document = self.file.parse(PolicyFile)
        modules: dict[str, ModuleType] = {}
        if self.code.paths:  # it was built before, by the process that sent it
            sys.meta_path.insert(0, self.code)
        functions = {
            name: TimeLimited(_function(self, location, name, parameters, modules))
            for location, name, parameters in _named_functions(document)
        }
        code = [digest(self.code.text_of(module)) for module in modules.values()]
        identity = fingerprint([document.model_dump(exclude_defaults=True), code])
        return Policy(document, identity, functions, self.signing_key)


def load_policy(path: str | os.PathLike[str] | None) -> Policy:
    """Read a policy file, and import its Python checks.

    Args:
        path: The YAML file. With None, the policy has no rules.

    Raises:
        ConfigError: The file cannot be read, or could not be enforced. The message names the line.

    Example:
        load_policy("policy.yaml").effect_of("issue_refund")  # "write"
    """
    if path is None:
        return Policy(PolicyFile(), fingerprint(None), is_given=False)
    return PolicySource.read(path).build()


def parse_policy(file: YamlFile) -> PolicyFile:
    """Validate a policy's keys. This imports none of its checks, and reads no key. Raises ConfigError."""
    _refuse_ambiguous_values(file)
    document = file.parse(PolicyFile)
    _refuse_cycles(file, document)
    return document


def _refuse_ambiguous_values(file: YamlFile) -> None:
    """Refuse a value such as NO or 0123 in a schema's choices. YAML reads it as false or 83, so no text equals it."""
    for location, text in file.converted_scalars():
        if {"enum", "const"} & {*location[-2:]} and not _JSON_LITERAL.fullmatch(text):
            raise file.error(location, f"YAML does not read {text} as text. Put it in quotes, or write it as JSON.")


def _refuse_cycles(file: YamlFile, document: PolicyFile) -> None:
    patterns = [*document.tools, *(pattern for rules in document.tools.values() for pattern in rules.after)]
    names = dict.fromkeys(name for pattern in patterns for name in alternatives(pattern))
    graph: dict[str, dict[str, str]] = {name: {} for name in names}
    for key, rules in document.tools.items():
        for name in (name for name in names if rules.after and matches(key, name)):
            for needed in prerequisites(key, rules, name):
                graph[name] |= {other: key for other in names if matches(needed, other)}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise file.error(
            ("tools", graph[cycle[0]][cycle[1]], "after"),
            f"the order has a cycle, so none of these could go first: {' after '.join(cycle)}. Remove one of them.",
        ) from None


def _check_against_allowed(file: YamlFile, document: PolicyFile) -> None:
    """Refuse an entry that misspells an allowed tool, and warn of any other that `allowed` leaves out.

    The other may be right: a handoff, an MCP tool's second name, or a tool that is withdrawn for now.
    """
    if document.allowed is None:
        return
    entries = document.entry_names()
    without_entry = [tool for tool in document.allowed_names() if tool not in entries]
    for key, rules in document.tools.items():
        for name in () if rules.forbidden else filter(is_name, alternatives(key)):
            if any(matches(pattern, name) for pattern in document.allowed):
                continue
            problem, cure = f"{name} is not among the allowed tools", "If it must not be called, add forbidden: true."
            if meant := next((tool for tool in without_entry if is_near_miss(name, tool)), None):
                raise file.error(("tools", key), f"{problem}, so its rules never apply. Did you mean {meant}? {cure}")
            logger.warning("%s", file.error(("tools", key), f"{problem}. Check its name. {cure}"))


def _signing_key(file: YamlFile, document: PolicyFile) -> bytes | None:
    place, source = ("signing_key",), document.signing_key
    if source is None:
        return None
    if (source.env is None) == (source.file is None):
        raise file.error(place, "signing_key needs either env or file. Give one of them.")
    try:
        key = (file.path.parent / source.file).read_bytes() if source.file else os.getenv(source.env or "", "").encode()
    except OSError as error:
        raise file.error(place, f"the signing key's file cannot be read: {error.strerror}. Check the path.") from None
    if not key.strip():
        raise file.error(place, f"{source.env or source.file} is empty or unset. Put the signing key in it.")
    return key.strip()


def _named_functions(document: PolicyFile) -> Iterator[tuple[Location, str, tuple[str, ...]]]:
    for index, name in enumerate(document.python):
        yield ("python", index), name, ("trajectory",)
    for key, rules in document.tools.items():
        for index, name in enumerate(rules.python):
            yield ("tools", key, "python", index), name, ("call", "history")


def _function(
    source: PolicySource, location: Location, name: str, parameters: tuple[str, ...], modules: dict[str, ModuleType]
) -> Callable[..., Any]:
    file = source.file
    home, _, attribute = name.rpartition(":")
    if not home:
        raise file.error(location, f"{name} names no function. Write FILE.py:NAME or MODULE:NAME.")
    try:
        if home not in modules:
            modules[home] = source.code.module(home, file.path.parent)
        function: Callable[..., Any] = getattr(modules[home], attribute)
    except Exception as error:  # importing runs the user's code
        cause = one_line(f"{type(error).__name__}: {error}", 200)
        raise file.error(location, f"cannot import {name} ({cause}). Check the name, and that it runs.") from None
    if not _takes(function, parameters):
        raise file.error(location, f"{name} cannot be called. Write it as def {attribute}({', '.join(parameters)}).")
    return resolve_late(modules[home], attribute) if home.endswith(".py") else function


def _takes(function: Any, parameters: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        return False
    return not (inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function))
