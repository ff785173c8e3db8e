"""From an issue to a policy rule: a model proposes one, code tries it on the stored runs, and a person accepts it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import reduce
from heapq import nlargest
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import yaml

from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.issues.editor import IssueEditor
from otel_trajeval.issues.evidence import with_evidence
from otel_trajeval.issues.issue import Issue, Issues
from otel_trajeval.issues.policy_edit import NewRule, PolicyText, violation_names
from otel_trajeval.issues.rule_prompt import RuleReply, rule_prompt, sent_back
from otel_trajeval.judge import JudgeError, Model, Prompt, parse_reply
from otel_trajeval.llm import JudgeClient, JudgeLimits
from otel_trajeval.model import Evaluation, JudgeRun, Trajectory
from otel_trajeval.policy import Policy, check
from otel_trajeval.policy.expressions import TOO_MUCH_WORK
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import Settings
from otel_trajeval.store import WeightedVerdict
from otel_trajeval.store.verdicts import require_writable
from otel_trajeval.util.json import fingerprint
from otel_trajeval.util.text import counted, jaccard, one_line

DEFAULT_POLICY = Path("policy.yaml")
ROUTES_SHOWN = 20
RUNS_LISTED = 10

Kind = Literal["issue", "passing", "other"]


class RunResult(NamedTuple):
    """A stored run that breaks a rule, or in which it could not be checked."""

    run_id: str
    kind: Kind
    rule: str
    explanation: str


@dataclass
class Backtest:
    """What a rule finds in the stored runs. Each list has a run once."""

    runs: dict[Kind, int] = field(default_factory=lambda: {"issue": 0, "passing": 0, "other": 0})
    broken: list[RunResult] = field(default_factory=list)
    unchecked: list[RunResult] = field(default_factory=list)
    catching: set[str] = field(default_factory=set)
    """The parts of the rule that some run of the issue breaks."""

    def broken_in(self, kind: Kind) -> list[RunResult]:
        return [result for result in self.broken if result.kind == kind]

    def lines(self) -> Iterator[str]:
        caught, blamed, others = (self.broken_in(kind) for kind in self.runs)
        yield f"It catches {len(caught):,} of the issue's {counted(self.runs['issue'], 'run')}."
        if self.runs["passing"]:
            advice = " They may really break it, so read them before you decide." if blamed else ""
            yield f"It would blame {len(blamed):,} of {counted(self.runs['passing'], 'passing run')}.{advice}"
            yield from _listed(blamed)
        else:
            yield "The store has no passing run, so nothing shows whether it would blame one."
        if others:
            yield f"It is also broken in {counted(len(others), 'run')} that failed otherwise or had no result."
        passing = sum(result.kind == "passing" for result in self.unchecked)
        advice = f", {passing:,} of them passing. The Guard denies a call that it cannot check" if passing else ""
        yield f"It could not be checked in {counted(len(self.unchecked), 'run')}{advice}."
        yield from _listed(self.unchecked)


@dataclass(frozen=True)
class RuleProposal:
    """The result of asking for a rule. It has a rule, a backtest, a diff and a code only if `status` is `offered`."""

    status: Literal["offered", "refused", "inexpressible", "judge_failed"]
    judge: JudgeRun
    policy: Path
    refusals: tuple[str, ...] = ()
    """Why each earlier reply was refused."""
    reasoning: str = ""
    question: str = ""
    """A question for the judge's rubric, for when there is no rule."""
    rule: str = ""
    backtest: Backtest | None = None
    diff: str = ""

    @property
    def code(self) -> str:
        """What `accept_rule` needs. It stands for this rule in this file, so nothing else can be accepted by it."""
        return _code(self.rule, self.policy)

    def report(self) -> str:
        """Describe the result in printable text, without the diff."""
        lines = [f"A reply was refused: {refusal}" for refusal in self.refusals]
        if self.reasoning:
            lines.append(f"The model says: {self.reasoning}")
        if self.backtest:
            lines += ["The rule was tried on the stored runs.", *self.backtest.lines()]
        elif self.status == "judge_failed":
            lines.append(f"The model gave no answer: {one_line(self.judge.error or self.judge.status, 500)}")
        else:
            lines.append("No rule was found." if self.status == "refused" else "No rule can express this cause.")
            rubric = yaml.safe_dump({"questions": {"cause": self.question}}, allow_unicode=True, width=1000)
            lines += ["A model judge can look for it, if you add this to the file given as --rubric:", "", rubric]
        return "\n".join(lines).rstrip() + "\n"


def propose_rule(store: Path, settings: Settings, issue_id: str, *, model: Model | None = None) -> RuleProposal:
    """Ask a model for a rule, in at most two calls, and try it on the stored runs. No policy file is changed.

    A rule that is offered is kept with the issue, for `accept_rule`.

    Args:
        store: The store.
        settings: They name the judge, its cap and the policy file.
        issue_id: The issue.
        model: A model to use in place of the provider that the settings name.

    Raises:
        ConfigError: No model is named, or the policy file is wrong.
        InputError: The store has no such issue, or the issue already comes from a rule.
    """
    editor = IssueEditor(store, settings)
    issue = editor.issues.get(issue_id)
    settings = settings.for_service(issue.record.service)
    if issue.record.source == "policy":
        raise InputError(f"{issue.id} is already caught by the rule {issue.record.rule}. The Guard can enforce it.")
    if not (settings.uses_model or model):
        raise ConfigError("a model proposes the rule, and none is named. Give --judge PROVIDER:MODEL.")
    require_writable(store)
    policy = PolicyText.read(settings.policy or DEFAULT_POLICY)
    # The reply speaks of several runs, so `purge` could not find it in the cache.
    settings = settings.model_copy(update={"judge_cache": False})
    with closing(JudgeLimits(settings)) as limits:
        proposal = _ask(JudgeClient(settings, limits, model), issue, editor.issues, policy, settings)
    if proposal.rule:
        editor.propose(issue.id, proposal.rule)
    return proposal


def accept_rule(store: Path, settings: Settings, issue_id: str, code: str) -> tuple[Path, tuple[str, ...]]:
    """Add the rule that was offered under `code` to the policy, and count its violations as runs of the issue.

    No model is called. The file is read afresh, so edits made since the offer stay. Returns it, and the rule's names.

    Raises:
        InputError: The issue's last offer, for this file, has another code.
        ConfigError: The policy now has a rule of that name, or cannot be written.
    """
    editor = IssueEditor(store, settings)
    issue = editor.issues.get(issue_id)
    path, offered = settings.for_service(issue.record.service).policy or DEFAULT_POLICY, issue.record.wording.proposal
    if not offered or code != _code(offered, path):
        raise InputError(
            f"{one_line(code, 40)} is not the rule last offered for {issue.id} and {path}. "
            "Give the same --policy as then, or ask for a rule again."
        )
    require_writable(store)
    rule = NewRule.parse(offered)
    PolicyText.read(path).with_rule(rule).save()
    for name in rule.names:
        editor.attach_rule(issue.id, name)
    return path, rule.names


def _code(rule: str, policy: Path) -> str:
    return fingerprint([rule, str(policy.resolve())])[:10]


def _ask(client: JudgeClient, issue: Issue, issues: Issues, policy: PolicyText, settings: Settings) -> RuleProposal:
    """Ask, and if the reply is of no use, say why and ask once more."""
    prompt = first = _prompt(issue, issues, policy, settings)
    calls: list[JudgeRun] = []
    result = RuleProposal("refused", JudgeRun(), policy.path, question=f"Did this happen: {issue.title}?")
    for _ in range(2):
        text, call = client.ask(prompt, check=str)
        calls.append(call)
        result = replace(result, judge=reduce(JudgeRun.followed_by, calls))
        if text is None:
            return replace(result, status="judge_failed")
        reply = RuleReply(rule="")
        try:
            reply = parse_reply(RuleReply, text)
            result = replace(result, question=one_line(reply.question, 400) or result.question)
            reasoning = one_line(reply.reasoning, 1000)
            if not reply.rule.strip():
                return replace(result, status="inexpressible", reasoning=reasoning)
            rule = NewRule.parse(reply.rule)
            edited = policy.with_rule(rule)
            backtest = _try(rule, policy, issue, issues, settings)
            _require_catches(rule, backtest)
        except (JudgeError, ConfigError) as error:
            result = replace(result, refusals=(*result.refusals, one_line(str(error), 1000)))
            prompt = sent_back(first, reply.rule, Redactor(settings).text(str(error)))
        else:
            diff = policy.diff_to(edited)
            return replace(result, status="offered", reasoning=reasoning, rule=rule.text, backtest=backtest, diff=diff)
    return result


def _prompt(issue: Issue, issues: Issues, policy: PolicyText, settings: Settings) -> Prompt:
    """Show the issue's latest runs, and the agent's passing runs that are hardest to tell from them."""
    latest = islice(with_evidence(reversed(issue.runs), settings), ROUTES_SHOWN)
    failed = [Evaluation(trajectory, run.verdict) for run, trajectory in latest]
    if not failed:
        raise InputError(f"the store no longer holds a run of {issue.id}, so no rule could be tried.")
    used = {step.name for each in failed for step in each.trajectory.tool_steps}
    blamed = used & {step.step_name for each in failed for step in each.verdict.failure_steps[:1]}

    def likeness(run: Trajectory) -> tuple[int, float]:
        tools = {step.name for step in run.tool_steps}
        return len(tools & blamed), jaccard(tools, used)

    owner = issue.record.service, issue.record.agent
    passed = (run for run in issues.runs if _passed(run) and (run.verdict.service, run.verdict.agent) == owner)
    passing = nlargest(ROUTES_SHOWN, (trajectory for _, trajectory in with_evidence(passed, settings)), key=likeness)
    wording, taken = {"title": issue.title, "fix": issue.fix}, violation_names(policy.document)
    return rule_prompt(wording, failed, passing, taken, redactor=Redactor(settings), budget=settings.budget)


def _try(rule: NewRule, policy: PolicyText, issue: Issue, issues: Issues, settings: Settings) -> Backtest:
    """Check the rule alone, read as the policy would read it, in every stored run."""
    context = {"consent": policy.document.consent, "cases": policy.document.cases}
    alone = Policy(rule.document.model_copy(update=context), "")
    # A tool's first entry also turns on the check of its arguments against its definition.
    names = {*rule.names, "schema"}
    own, backtest = {run.entry.key for run in issue.runs}, Backtest()
    for run, trajectory in with_evidence(issues.runs, settings):
        kind: Kind = "issue" if run.entry.key in own else "passing" if _passed(run) else "other"
        backtest.runs[kind] += 1
        found = check(trajectory, alone)
        if costly := next((each for each in found.unchecked if TOO_MUCH_WORK in each.reason), None):
            raise ConfigError(f"{costly.rule} cannot be used: {TOO_MUCH_WORK}.")
        broken = [each for each in found.violations if each.rule in (names if kind == "passing" else rule.names)]
        if broken:
            step = "".join(f"step {step_id}: " for step_id in broken[0].step_ids[:1])
            backtest.broken.append(RunResult(trajectory.id, kind, broken[0].rule, step + broken[0].explanation))
            backtest.catching.update(each.rule for each in broken if kind == "issue")
        elif unchecked := next((each for each in found.unchecked if each.rule in names), None):
            backtest.unchecked.append(RunResult(trajectory.id, kind, unchecked.rule, unchecked.reason))
    return backtest


def _require_catches(rule: NewRule, backtest: Backtest) -> None:
    """Refuse a rule with a part that catches nothing, since only the issue justifies a change to the policy."""
    for name in rule.names:
        if name not in backtest.catching:
            reasons = [each.explanation for each in backtest.unchecked if (each.kind, each.rule) == ("issue", name)]
            why = f" It could not be checked in {len(reasons):,}: {reasons[0]}." if reasons else ""
            raise ConfigError(f"{name} catches none of the issue's {counted(backtest.runs['issue'], 'run')}.{why}")


def _passed(run: WeightedVerdict) -> bool:
    return run.verdict.outcome in ("pass", "no_findings")


def _listed(results: Sequence[RunResult]) -> Iterator[str]:
    for result in results[:RUNS_LISTED]:
        yield f"  {one_line(result.run_id, 80)} ({result.kind}): {one_line(result.explanation, 300)}"
    if len(results) > RUNS_LISTED:
        yield f"  and {len(results) - RUNS_LISTED:,} more"
