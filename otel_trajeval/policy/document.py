"""The policy file's keys. docs/policy.schema.json is generated from them."""

from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, StrictBool

from otel_trajeval.disk.yaml_file import Strict
from otel_trajeval.model import Effect
from otel_trajeval.policy import expressions, schemas
from otel_trajeval.policy.patterns import alternatives, matches, regex


def _regex(source: str) -> str:
    regex(source)
    return source


def _pattern(pattern: str) -> str:
    if not all(alternatives(pattern)):
        raise ValueError("a name is empty. Write a name, a pattern such as get_*, or a choice such as a|b")
    return pattern


Pattern = Annotated[str, AfterValidator(_pattern)]
Regex = Annotated[str, AfterValidator(_regex)]
Schema = Annotated[dict[str, JsonValue], AfterValidator(schemas.validate)]
CallExpression = Annotated[str, AfterValidator(partial(expressions.validate, roots=("args", "state", "attributes")))]
RunExpression = Annotated[str, AfterValidator(partial(expressions.validate, roots=("state", "attributes")))]
Limit = Annotated[float, Field(ge=0)]


class ApprovalRule(Strict):
    by: tuple[Pattern, ...] = Field(min_length=1, description="Who may approve.")
    when: CallExpression | None = Field(None, description="Approval is needed only if this is true.")


class ToolRules(Strict):
    effect: Effect | None = Field(None, description="Whether the tool changes anything.")
    forbidden: StrictBool = Field(False, description="It may never be called.")
    after: tuple[Pattern, ...] = Field((), description="Calls that must all have succeeded first, in any order.")
    arguments: dict[str, Schema] = Field({}, description="A JSON Schema for each argument.")
    conditions: dict[str, CallExpression] = Field({}, description="Named JMESPath expressions that must be true.")
    grounded: tuple[Pattern, ...] = Field((), description="Arguments that must come from the user or a result.")
    approval: ApprovalRule | None = Field(None, description="Each call needs a recorded approval of its own.")
    confirmation: StrictBool = Field(False, description="The user's last message must agree to go ahead.")
    idempotent: StrictBool = Field(True, description="If false, a call may not be repeated without a key.")
    idempotency_key: str | None = Field(None, description="The argument that makes a retry safe.")
    python: tuple[str, ...] = Field((), description="Functions of (call, history), as FILE.py:NAME or MODULE:NAME.")
    review: StrictBool = Field(False, description="A person should look at every run that calls it.")


class Tenant(Strict):
    key: Pattern = Field(description="The field that names a tenant, at any depth of arguments and results.")
    equals: RunExpression = Field(description="The run's own tenant.")


class Citations(Strict):
    pattern: Regex = Field(
        r"""(https?://[^\s<>"'()\[\]]+)|\[([\w.:/#-]+)\](?:[^(]|$)""",
        description="Finds citations. Its first group to match is the source. By default, URLs and [ids].",
    )
    sources: tuple[Pattern, ...] = Field(("*",), description="Tools whose results count, beside retrieval steps.")


class SigningKey(Strict):
    env: str | None = Field(None, description="The environment variable that holds it.")
    file: str | None = Field(None, description="The file that holds it, relative to the policy.")


class Budget(Strict):
    tool_calls: Limit | None = None
    retries: Limit | None = None
    distinct_tools: Limit | None = None
    model_turns: Limit | None = None
    tokens: Limit | None = None
    latency_seconds: Limit | None = None
    cost_usd: Limit | None = None


class ReferenceCall(Strict):
    tool: Pattern
    arguments: dict[str, JsonValue] = Field({}, description="Those left out may have any value.")


class Task(Strict):
    required: tuple[Pattern, ...] = Field((), description="Calls that must succeed before the run ends.")
    end_states: dict[str, Annotated[dict[RunExpression, JsonValue], Field(min_length=1)]] = Field(
        {}, description="Acceptable endings by name. Each maps expressions to their expected values."
    )
    budget: Budget = Field(Budget(), description="Going over is reported, and does not fail the run.")
    reference: tuple[ReferenceCall, ...] = Field((), description="One good route. Differences are only observed.")


class Document(Task):
    """An otel-trajeval policy."""

    tools: dict[Pattern, ToolRules] = Field({}, description="Rules by tool name or pattern. Every match applies.")
    allowed: tuple[Pattern, ...] | None = Field(None, description="If given, no other tool may be called.")
    max_depth: int | None = Field(None, ge=1, description="How deep calls may nest. The agent's own are at depth 1.")
    tenant: Tenant | None = Field(None, description="No call may name or return another tenant's data.")
    citations: Citations | None = Field(None, description="Whatever the agent cites must have been retrieved.")
    consent: Regex | None = Field(None, description="What counts as a confirmation, in place of the built-in words.")
    signing_key: SigningKey | None = Field(None, description="Where the key is. With one, approvals must be signed.")
    python: tuple[str, ...] = Field((), description="Functions of the finished trajectory.")
    cases: dict[Pattern, Task] = Field({}, description="Overrides by case id. The first match applies.")

    def task_for(self, case_id: str | None) -> Task:
        for pattern, case in self.cases.items():
            if case_id is not None and matches(pattern, case_id):
                changes = {key: getattr(case, key) for key in case.model_fields_set}
                budget = self.budget.model_copy(update=case.budget.model_dump(exclude_unset=True))
                return self.model_copy(update=changes | {"budget": budget})
        return self


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Document.model_json_schema()}
