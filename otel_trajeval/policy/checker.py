"""Applies a policy to calls one at a time. Both the Guard and evaluation go through here, so they agree."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from otel_trajeval.model import APPROVAL_USE, Record, Trajectory, field_of
from otel_trajeval.policy import call_checks, consent, functions
from otel_trajeval.policy.call_checks import Check
from otel_trajeval.policy.calls import Call, Parameters
from otel_trajeval.policy.history import History
from otel_trajeval.policy.results import CheckResult, attempt
from otel_trajeval.policy.schema import ApprovalRule, Policy, ToolRules, python_rule


class PolicyChecker:
    """Checks the calls of one run in order, and keeps the history that the rules read."""

    def __init__(self, policy: Policy, run: Trajectory, parameters: Mapping[str, Parameters] | None = None) -> None:
        self._policy = policy
        self._document = policy.document
        self._attempts = call_checks.Attempts()
        grounded = any(rules.grounded for rules in self._document.tools.values())
        self.history = History(run, track_sources=grounded, parameters=parameters)
        self.history.real_names.update(self._document.allowed_names())
        self.history.entry_names = policy.entry_names

    def objections(self, call: Call) -> list[CheckResult]:
        """List the rules that a call about to begin breaks or leaves unchecked. This changes nothing."""
        findings = (attempt(rule, test, call, self.history) for rule, test in self._checks(call.tool, call.step.alias))
        return [finding for finding in findings if finding]

    def begin(self, call: Call) -> None:
        """Add a call to the history as it begins, and use up its approval."""
        if call.step.step_id > 0:
            self._spend(call.tool, call.digests, call.earliest_ns)
        for rules in self._policy.rules_for(call.tool, call.step.alias).values():
            self._attempts.add(rules, call)
        self.history.begin(call)

    def note(self, record: Record) -> None:
        """Add a record to the history."""
        if record.name == APPROVAL_USE:
            self._spend(field_of(record, "tool"), [field_of(record, "arguments_digest")], record.time_ns)
        else:
            self.history.note(record)

    def rule_names(self) -> list[str]:
        """Name every rule that applies to a call of some tool."""
        entries = self._document.tools.items()
        named = [f"{key}.{name}" for key, rules in entries for name, _ in self._checks_in(key, rules, key)]
        return list(dict.fromkeys([*named, *(name for name, _ in self._checks(""))]))

    def approval_rules(self, tool: str) -> list[ApprovalRule]:
        return [rules.approval for rules in self._policy.rules_for(tool).values() if rules.approval]

    def _spend(self, tool: str, digests: Sequence[str], time_ns: int | None) -> None:
        consent.spend(self.approval_rules(tool), self._policy.signing_key, (tool, digests), time_ns, self.history)

    def _checks(self, tool: str, alias: str | None = None) -> Iterator[tuple[str, Check]]:
        """Yield every rule that applies to a call of this tool, by name."""
        document, entries = self._document, self._policy.rules_for(tool, alias)
        if document.allowed is not None:
            yield "allowed", partial(call_checks.allowed, document.allowed)
        if others := self._policy.names_not_for(tool, alias):
            yield call_checks.SPELLING_RULE, partial(call_checks.spelt_right, others)
        if entries:
            yield call_checks.SCHEMA_RULE, call_checks.fits_tool_schema
        for entry, rules in entries.items():
            for name, check in self._checks_in(entry, rules, tool):
                yield f"{entry}.{name}", check
        if document.tenant:
            yield "tenant", partial(call_checks.tenant_in_arguments, document.tenant)
        if document.max_depth:
            yield "max_depth", partial(call_checks.max_depth, document.max_depth)
        yield "cancellation", call_checks.not_cancelled

    def _checks_in(self, entry: str, rules: ToolRules, tool: str) -> Iterator[tuple[str, Check]]:
        """Yield the check for each key of one entry under `tools`. A new rule for a tool is listed here."""
        if rules.forbidden:
            yield "forbidden", call_checks.forbidden
        if needed := call_checks.prerequisites(entry, rules, tool):
            yield "after", partial(call_checks.after, needed)
        for name, schema in rules.arguments.items():
            yield f"arguments.{name}", partial(call_checks.argument, entry, name, schema)
        for name, source in rules.conditions.items():
            yield f"conditions.{name}", partial(call_checks.condition, entry, name, source)
        if rules.grounded:
            yield "grounded", partial(call_checks.grounded, entry, rules.grounded)
        if approval := rules.approval:
            granted = partial(consent.granted, approval, self._policy.signing_key)
            yield (
                "approval",
                partial(call_checks.only_when, entry, approval.when, granted) if approval.when else granted,
            )
        if rules.confirmation:
            yield "confirmation", partial(consent.given, self._document.consent)
        if rules.repeats_are_unsafe:
            yield "idempotent", partial(self._attempts.not_repeated, entry, rules)
        for name in rules.python:
            yield python_rule(name), partial(functions.on_call, self._policy.functions[name])
