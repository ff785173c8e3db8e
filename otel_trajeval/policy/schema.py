"""The policy file's keys, and a loaded policy. docs/policy.schema.json is generated from the keys."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, StrictBool, field_validator

from otel_trajeval.model import Effect
from otel_trajeval.policy import expressions
from otel_trajeval.policy import json_schema as schemas
from otel_trajeval.policy.calls import alternatives, is_name, matches
from otel_trajeval.util.regex import checked_regex
from otel_trajeval.util.yaml import Strict, set_values


def _pattern(pattern: str) -> str:
    if not all(alternatives(pattern)):
        raise ValueError("a name is empty. Write a name, a pattern such as get_*, or a choice such as a|b")
    return pattern


def _tool_pattern(pattern: str) -> str:
    if any(_NO_TOOL_NAME.search(name) or name.count("(") != name.count(")") for name in alternatives(pattern)):
        raise ValueError("this is not a list or a regular expression. Write a|b for either name, and * for any text")
    return pattern


_NO_TOOL_NAME = re.compile(r"\A\^|[,{}\\]|\$\Z")

Pattern = Annotated[str, AfterValidator(_pattern)]
ToolPattern = Annotated[Pattern, AfterValidator(_tool_pattern)]
Regex = Annotated[str, AfterValidator(checked_regex)]
Schema = Annotated[dict[str, JsonValue], AfterValidator(schemas.validate)]
CallExpression = Annotated[str, AfterValidator(partial(expressions.validate, roots=("args", "state", "attributes")))]
RunExpression = Annotated[str, AfterValidator(partial(expressions.validate, roots=("state", "attributes")))]
Limit = Annotated[float, Field(ge=0)]


class PolicySection(Strict):
    @field_validator("*", mode="before")
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        """Refuse a key that was left blank, which would switch its rule off in silence."""
        if value is None:
            raise ValueError("has no value. Give it one, or remove it")
        return value


class ApprovalRule(PolicySection):
    by: tuple[Pattern, ...] = Field(min_length=1, description="Who may approve.")
    when: CallExpression | None = Field(default=None, description="Approval is needed only if this is true.")


class ToolRules(PolicySection):
    effect: Effect | None = Field(default=None, description="Whether the tool changes anything.")
    forbidden: StrictBool = Field(default=False, description="It may never be called.")
    after: tuple[Pattern, ...] = Field(
        default=(), description="Calls that must all have succeeded first, in any order."
    )
    arguments: dict[str, Schema] = Field(default={}, description="A JSON Schema for each argument.")
    conditions: dict[str, CallExpression] = Field(
        default={}, description="Named JMESPath expressions that must be true."
    )
    grounded: tuple[Pattern, ...] = Field(default=(), description="Arguments that must come from the user or a result.")
    approval: ApprovalRule | None = Field(default=None, description="Each call needs a recorded approval of its own.")
    confirmation: StrictBool = Field(default=False, description="The user must be asked about the action, and agree.")
    idempotent: StrictBool = Field(default=True, description="If false, a call may not be repeated without a key.")
    idempotency_key: str | None = Field(default=None, description="The argument that makes a retry safe.")
    python: tuple[str, ...] = Field(
        default=(), description="Functions of (call, history), as FILE.py:NAME or MODULE:NAME."
    )
    review: StrictBool = Field(default=False, description="A person should look at every run that calls it.")

    @property
    def repeats_are_unsafe(self) -> bool:
        return not self.idempotent or self.idempotency_key is not None


class Tenant(PolicySection):
    key: Pattern = Field(description="The field that names a tenant, at any depth of arguments and results.")
    equals: RunExpression = Field(description="The run's own tenant.")


class Citations(PolicySection):
    pattern: Regex = Field(
        default=r"""\[[^\[\]]*\]\(|(https?://[^\s<>"'()\[\]]+)|\[([\w.:/#-]+)\]""",
        description="Finds citations. Its first group to match is the source. By default, URLs and [ids].",
    )
    sources: tuple[Pattern, ...] = Field(
        default=("*",), description="Tools whose results count, beside retrieval steps."
    )


class SigningKey(PolicySection):
    env: str | None = Field(default=None, description="The environment variable that holds it.")
    file: str | None = Field(default=None, description="The file that holds it, relative to the policy.")


class Budget(PolicySection):
    tool_calls: Limit | None = None
    retries: Limit | None = None
    distinct_tools: Limit | None = None
    model_turns: Limit | None = None
    tokens: Limit | None = None
    latency_seconds: Limit | None = None
    cost_usd: Limit | None = None


class ReferenceCall(PolicySection):
    tool: Pattern
    arguments: dict[str, JsonValue] = Field(default={}, description="Those left out may have any value.")


class Task(PolicySection):
    required: tuple[Pattern, ...] = Field(default=(), description="Calls that must succeed before the run ends.")
    end_states: dict[str, Annotated[dict[RunExpression, JsonValue], Field(min_length=1)]] = Field(
        default={}, description="Acceptable endings by name. Each maps expressions to their expected values."
    )
    budget: Budget = Field(default=Budget(), description="Going over is reported, and does not fail the run.")
    reference: tuple[ReferenceCall, ...] = Field(
        default=(), description="One good route. Differences are only observed."
    )


class PolicyFile(Task):
    """An otel-trajeval policy."""

    tools: dict[ToolPattern, ToolRules] = Field(
        default={}, description="Rules by tool name or pattern. Every match applies."
    )
    conditions: dict[str, RunExpression] = Field(
        default={}, description="Named JMESPath expressions that must be true when the run ends."
    )
    allowed: tuple[Pattern, ...] | None = Field(default=None, description="If given, no other tool may be called.")
    max_depth: int | None = Field(
        default=None, ge=1, description="How deep calls may nest. The agent's own are at depth 1."
    )
    tenant: Tenant | None = Field(default=None, description="No call may name or return another tenant's data.")
    citations: Citations | None = Field(default=None, description="Whatever the agent cites must have been retrieved.")
    consent: Regex | None = Field(
        default=None, description="What counts as a confirmation, in place of the built-in words."
    )
    signing_key: SigningKey | None = Field(
        default=None, description="Where the key is. With one, approvals must be signed."
    )
    python: tuple[str, ...] = Field(default=(), description="Functions of the finished trajectory.")
    cases: dict[Pattern, Task] = Field(default={}, description="Overrides by case id. The first match applies.")

    def allowed_names(self) -> list[str]:
        """List the tools that `allowed` names in full."""
        return [name for pattern in self.allowed or () for name in alternatives(pattern) if is_name(name)]

    def entry_names(self) -> set[str]:
        """The names and patterns under `tools`, with each `a|b` taken apart."""
        return {name for key in self.tools for name in alternatives(key)}

    def task_for(self, case_id: str | None) -> Task:
        """Return the rules for the run, with the overrides of the first case that matches."""
        for pattern, case in self.cases.items():
            if case_id is not None and matches(pattern, case_id):
                budget = self.budget.model_copy(update=case.budget.model_dump(exclude_unset=True))
                return self.model_copy(update=set_values(case) | {"budget": budget})
        return self

    def rule_names(self, case_id: str | None) -> tuple[str, ...]:
        """Name every rule that applies to a run of this case, so that a comparison can tell when one was dropped.

        Each item of a list counts as a rule of its own.
        """
        task = self.task_for(case_id)
        switches = ("allowed", "max_depth", "tenant", "citations", "signing_key")
        names = [name for name in switches if getattr(self, name) is not None]
        for key, rules in self.tools.items():
            names += [f"{key}.{name}" for name in ("forbidden", "approval", "confirmation") if getattr(rules, name)]
            names += [f"{key}.idempotent"] if rules.repeats_are_unsafe else []
            for kind in ("after", "arguments", "conditions", "grounded"):
                names += [f"{key}.{kind}.{item}" for item in getattr(rules, kind)]
            names += [f"{key}.{python_rule(name)}" for name in rules.python]
        names += map(python_rule, self.python)
        names += [f"required.{pattern}" for pattern in task.required]
        names += [f"conditions.{name}" for name in self.conditions]
        names += ["end_states"] if task.end_states else []
        return (*names, *(f"budget.{name}" for name, limit in task.budget if limit is not None))


def python_rule(function: str) -> str:
    """Name the rule of a Python check: `python.small` for `checks.py:small`."""
    return f"python.{function.rpartition(':')[2]}"


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **PolicyFile.model_json_schema()}


@dataclass(frozen=True, eq=False)
class Policy:
    """A policy file with its Python checks imported and its signing key read."""

    document: PolicyFile
    fingerprint: str
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    signing_key: bytes | None = field(default=None, repr=False)
    is_given: bool = True
    """False where there is no policy file, and so the document is empty."""

    def rules_for(self, tool: str, alias: str | None = None) -> dict[str, ToolRules]:
        entries = self.document.tools.items()
        return {key: rules for key, rules in entries if matches(key, tool) or (alias and matches(key, alias))}

    def names_not_for(self, tool: str, alias: str | None = None) -> list[str]:
        """List the names whose rules do not apply to a tool. There are none to doubt if it has an entry of its own."""
        if not tool or not self.entry_names.isdisjoint((tool, alias)):
            return []
        applying = self.rules_for(tool, alias)
        others = (key for key, rules in self.document.tools.items() if rules.model_fields_set and key not in applying)
        return [name for key in others for name in alternatives(key)]

    @cached_property
    def entry_names(self) -> set[str]:
        return self.document.entry_names()

    def effect_of(self, tool: str) -> Effect | None:
        """Say whether a tool reads or writes, or return None if the policy does not.

        The tool's own entry decides, and then the first pattern that says. A tool that may not be repeated writes.
        """
        entries = self.rules_for(tool)
        effects = {pattern: rules.effect for pattern, rules in entries.items() if rules.effect}
        if effects:
            return effects.get(tool) or next(iter(effects.values()))
        return "write" if any(rules.repeats_are_unsafe for rules in entries.values()) else None
