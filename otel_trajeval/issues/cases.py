"""An issue's runs as regression cases, and the pytest file that replays them.

All that a run said is in the JSON files. The Python file is the same for every issue, so no trace text becomes code.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from otel_trajeval.errors import InputError
from otel_trajeval.issues.evidence import with_evidence
from otel_trajeval.issues.issue import Issue, Issues
from otel_trajeval.model import Step, ToolDefinition, Trajectory, parse
from otel_trajeval.policy import Policy, check, load_policy
from otel_trajeval.settings import Settings
from otel_trajeval.store import WeightedVerdict
from otel_trajeval.util.json import dumps, fingerprint, loads
from otel_trajeval.util.text import decode, escape_json_controls

DEFAULT_FOLDER = Path("regressions")
MAX_CASES = 20
_RUNS_SEARCHED = 200

_TEST_FILE = '''\
"""Regression tests for one issue. Each case in the folder beside this file is a recorded run that failed."""

from pathlib import Path

import pytest

from otel_trajeval import replay_case

HERE = Path(__file__)
FOLDER = HERE.with_name(HERE.stem.removeprefix("test_"))


def agent(messages, tools):
    """Run your agent for one turn of the user, and return its reply as text. This function may be async.

    `messages` is the chat so far, as dicts of "role" and "content". It is the same list on every turn.
    Give your agent `tools` in place of its real ones: tools["name"](**arguments) returns the recorded result.
    """
    pytest.fail(f"Fill in agent() in {HERE.name} with a call of your agent.", pytrace=False)


# With no case, the folder itself is tried, so that the test fails and is not skipped.
@pytest.mark.parametrize("case", sorted(FOLDER.glob("*.json")) or [FOLDER], ids=lambda path: path.stem)
def test_the_issue_does_not_come_back(case):
    replay_case(case, agent)
'''


@dataclass(frozen=True, slots=True)
class RecordedCall:
    tool: str
    arguments: str
    """As JSON."""
    result: str
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Repeat:
    """The blamed step: a call of `tool` with `text` as its arguments, or with no tool, a reply that holds `text`."""

    tool: str | None
    text: str
    after_only: tuple[str, ...] = ()
    """The tools that had been called. After any other, the same step may be right, which takes a judge to say."""


@dataclass(frozen=True, slots=True)
class MustNot:
    """What must not happen again. The cause is in words, and the other fields are the ways to check it exactly."""

    cause: str
    policy: str | None = None
    """The policy file, from the case's folder."""
    break_rules: tuple[str, ...] = ()
    trip_detectors: tuple[str, ...] = ()
    repeat: Repeat | None = None


@dataclass(frozen=True, slots=True)
class RegressionCase:
    """One failed run, with all that is needed to put an agent in the same situation."""

    run: str
    must_not: MustNot
    user_turns: tuple[str, ...]
    calls: tuple[RecordedCall, ...] = ()
    other_calls: tuple[RecordedCall, ...] = ()
    """A result of each tool that did not succeed here, taken from other runs, since a mended agent may call it."""
    earlier_steps: tuple[Step, ...] = ()
    system: str = ""
    tools: tuple[ToolDefinition, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)


class CaseFiles(NamedTuple):
    """The files of an issue's cases, each text by its path from the folder that they are meant for."""

    texts: dict[str, str]
    test_file: str


def case_files(
    issue: Issue, issues: Issues, settings: Settings, folder: Path = DEFAULT_FOLDER, *, limit: int = MAX_CASES
) -> CaseFiles:
    """Make a case of each of the issue's latest runs, and their test. Nothing is written.

    Args:
        issue: The issue.
        issues: Those of its store, whose other runs supply results for the tools that a run did not call.
        settings: They give the encryption key, and the policy that holds the issue's rules.
        folder: Where the files will be, from which the cases find the policy.
        limit: The most cases.

    Raises:
        ConfigError: The policy is wrong.
        InputError: The issue has no run left.
    """
    if not issue.runs:
        raise InputError(f"the store no longer holds a run of {issue.id}, so there is no case to write.")
    name = f"issue_{issue.id.removeprefix('i-')}"
    path = settings.for_service(issue.record.service).policy
    policy = load_policy(path)
    place = Path(os.path.relpath(path.resolve(), (folder / name).resolve())).as_posix() if path else None
    from_other_runs = _results_by_tool(issue, issues, settings)
    texts = {f"test_{name}.py": _TEST_FILE}
    for run, trajectory in islice(with_evidence(reversed(issue.runs), settings), limit):
        calls = tuple(_calls(trajectory))
        succeeded = {call.tool for call in calls if not call.failed}
        case = RegressionCase(
            run=trajectory.id,
            must_not=_must_not(issue, run, trajectory, policy, place),
            user_turns=tuple(step.output for step in trajectory.steps if step.type == "user") or (trajectory.task,),
            calls=calls,
            other_calls=tuple(call for tool, call in from_other_runs.items() if tool not in succeeded),
            earlier_steps=trajectory.earlier_steps,
            system=trajectory.system,
            tools=trajectory.tools,
            attributes=trajectory.attributes,
        )
        texts[f"{name}/{fingerprint(run.entry.key)[:12]}.json"] = _as_text(loads(dumps(case)))
    return CaseFiles(texts, f"test_{name}.py")


class WrittenCases(NamedTuple):
    new: list[Path]
    updated: int
    """How many of the cases that were there gained a rule."""
    without_rule: int
    """How many of the cases in the folder, old or new, no rule or detector catches."""


def write_cases(files: CaseFiles, folder: Path) -> WrittenCases:
    """Write the files that are not there yet. One that is there may have been edited, so it only gains new rules."""
    new, updated = [], 0
    for name, text in files.texts.items():
        path = folder / name
        try:
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.write(text.encode())
                new.append(path)
            elif (old := _case_at(path)) and (stronger := _with_rules(old, loads(text)["must_not"])):
                path.write_bytes(_as_text(stronger).encode())
                updated += 1
        except OSError as error:
            raise InputError(f"{path}: cannot write it: {error.strerror}. Choose another folder.") from None
    cases = filter(None, map(_case_at, (folder / Path(files.test_file).stem.removeprefix("test_")).glob("*.json")))
    weak = sum(not (case["must_not"].get("break_rules") or case["must_not"].get("trip_detectors")) for case in cases)
    return WrittenCases(new, updated, weak)


def _case_at(path: Path) -> dict[str, Any] | None:
    """Read a case as plain JSON, which keeps the keys that a person added. None if the file is no case."""
    with suppress(OSError, ValueError):
        parse(RegressionCase, text := decode(path.read_bytes()))
        return dict(loads(text))
    return None


def _with_rules(case: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any] | None:
    """Add the rules that a case lacks, which take the place of its check for a repeat. None if it lacks none."""
    had = set(case["must_not"].get("break_rules", ()))
    if had.issuperset(fresh["break_rules"]):
        return None
    rules = {"policy": fresh["policy"], "break_rules": sorted(had.union(fresh["break_rules"])), "repeat": None}
    return case | {"must_not": case["must_not"] | rules}


def _as_text(case: object) -> str:
    lines = json.dumps(case, indent=2, ensure_ascii=False).split("\n")
    return "\n".join(map(escape_json_controls, lines)) + "\n"


def _must_not(issue: Issue, run: WeightedVerdict, trajectory: Trajectory, policy: Policy, place: str | None) -> MustNot:
    """Choose a check that the recorded run itself fails. An issue's rule need not catch all of its runs."""
    broken = {each.rule for each in (*run.verdict.violations, *check(trajectory, policy).violations)}
    if place and (rules := issue.rules & broken):
        return MustNot(issue.title, place, break_rules=tuple(sorted(rules)))
    if detectors := issue.rules & {step.rule for step in run.verdict.failure_steps if step.source == "offline"}:
        return MustNot(issue.title, trip_detectors=tuple(sorted(detectors)))
    found = issue.diagnosis(run)
    acts = [step for step in trajectory.steps if step.type == "tool" or (step.type == "llm" and step.output)]
    if not acts:
        return MustNot(issue.title)
    blamed = next((step for step in acts if step.step_id >= (found.step_id or acts[-1].step_id)), acts[-1])
    before = tuple(dict.fromkeys(step.name for step in trajectory.tool_steps if step.step_id < blamed.step_id))
    if blamed.type == "tool":
        return MustNot(issue.title, repeat=Repeat(blamed.name, blamed.input, before))
    quote = found.evidence if found.evidence and found.evidence in blamed.output else blamed.output
    return MustNot(issue.title, repeat=Repeat(None, quote, before))


def _calls(run: Trajectory) -> Iterator[RecordedCall]:
    for step in run.tool_steps:
        if not step.paused:
            yield RecordedCall(step.name, step.input, step.output or step.error or "", step.status == "error")


def _results_by_tool(issue: Issue, issues: Issues, settings: Settings) -> dict[str, RecordedCall]:
    """Find a successful call of each tool in the agent's latest runs, those that did not fail first."""
    owner = issue.record.service, issue.record.agent
    own: Sequence[WeightedVerdict] = sorted(
        (run for run in reversed(issues.runs) if (run.verdict.service, run.verdict.agent) == owner),
        key=lambda run: run.failed,
    )
    found: dict[str, RecordedCall] = {}
    for _, trajectory in with_evidence(own[:_RUNS_SEARCHED], settings):
        for call in _calls(trajectory):
            if not call.failed:
                found.setdefault(call.tool, call)
    return found
