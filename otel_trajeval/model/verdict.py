"""The result of evaluating one run, and the findings of the policy and the judges from which it is made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from otel_trajeval.model.trajectory import Category, Coverage, ToolErrorClass, Trajectory
from otel_trajeval.util.json import dumps, loads

Layer = Literal["outcome", "process", "safety"]


@dataclass(frozen=True, slots=True)
class Violation:
    """A hard rule of the policy that the run broke. No score waives it."""

    rule: str
    step_ids: tuple[int, ...]
    """The step to blame comes first."""
    explanation: str = ""
    evidence: str = ""
    """A quote from that step."""
    tool_error: ToolErrorClass | None = None
    event_ids: tuple[int, ...] = ()
    layer: Layer = "safety"


@dataclass(frozen=True, slots=True)
class Unchecked:
    """A check whose evidence the trace lacks. It has not passed."""

    rule: str
    reason: str
    step_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolError:
    """A misuse of a tool, by its class."""

    kind: ToolErrorClass
    step_ids: tuple[int, ...]
    explanation: str = ""


@dataclass(frozen=True, slots=True)
class StateDifference:
    """A place where the state in which the run ended is not the one that the policy expects."""

    path: str
    expected: Any
    actual: Any


@dataclass(frozen=True, slots=True)
class Efficiency:
    """What the run used, and which of its calls were wasted."""

    tool_calls: int = 0
    retries: int = 0
    distinct_tools: int = 0
    model_turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    latency_seconds: float | None = None
    cost_usd: float | None = None
    """None where a model's price is unknown."""
    over_budget: tuple[str, ...] = ()
    repeated_requests: tuple[int, ...] = ()
    """This field and the next two hold step ids."""
    cycles: tuple[int, ...] = ()
    calls_after_goal: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Compliance:
    """All that checking a run against the policy found."""

    violations: tuple[Violation, ...] = ()
    """In the order they happened."""
    unchecked: tuple[Unchecked, ...] = ()
    tool_errors: tuple[ToolError, ...] = ()
    state_diff: tuple[StateDifference, ...] = ()
    reached_goal: bool | None = None
    """Whether the run ended in an acceptable state. None where the policy names none or the trace cannot tell."""
    observations: tuple[str, ...] = ()
    review_reasons: tuple[str, ...] = ()
    efficiency: Efficiency = Efficiency()


FindingSource = Literal["policy", "judge", "offline", "person"]
"""`person` is only in a verdict that a label has corrected for a report. No stored verdict has it."""
Role = Literal["root_cause", "contender", "symptom", "separate"]
"""A blamed step's place in the failure: its cause, another step that may be the cause, where it showed, or a failure
of its own."""
Confidence = Literal["high", "low"]
Severity = Literal["low", "medium", "high"]


@dataclass(frozen=True, slots=True)
class Hint:
    """A region around a warning or an error. It guides the judge, and decides nothing."""

    anchor: int
    step_ids: tuple[int, ...]
    rules: tuple[str, ...] = ()
    categories: tuple[Category, ...] = ()


@dataclass(frozen=True, slots=True)
class FailureStep:
    """A step that is blamed, with the reason and a quote by which it can be checked."""

    step_id: int
    category: Category
    explanation: str
    evidence: str
    """A quote from the step."""
    source: FindingSource
    verified: bool = True
    """Whether code found the quote in the text that was judged."""
    rule: str | None = None
    """The detector or policy rule behind it."""
    tool_error: ToolErrorClass | None = None
    # Copied from the step by the pipeline, so that a verdict can be read without its trajectory.
    span_id: str | None = None
    trace_id: str | None = None
    source_index: int | None = None
    step_type: str | None = None
    step_name: str | None = None
    agent: str | None = None
    role: Role | None = None
    """The first step of a verdict is its `root_cause`. None in a verdict of an earlier release."""


@dataclass(frozen=True, slots=True)
class OfflineFindings:
    """What the detectors found, with no model."""

    failure_steps: tuple[FailureStep, ...] = ()
    """Root cause first."""
    observations: tuple[str, ...] = ()
    """What deserves a mention and does not fail the run, such as an error that the agent recovered from."""
    suspicious: bool = False
    """Whether the run is worth a model call. True also on evidence too weak to blame a step."""
    review_reasons: tuple[str, ...] = ()
    """Signs that prove no failure, and that a person should look at. Empty if the run is blamed."""


Outcome = Literal["fail", "not_evaluated", "pass", "no_findings"]
Grade = Literal["pass", "fail", "unknown"]
JudgeStatus = Literal[
    "ok",
    # No call was meant to be made.
    "not_sampled",
    "no_content",
    # A call was wanted, and no usable answer came.
    "spend_refused",
    "circuit_open",
    "given_up",
    "timeout",
    "rate_limited",
    "api_error",
    "refusal",
    "cut_off",
    "invalid_reply",
]
DIMENSIONS = ("goal", "grounding", "execution", "recovery")


@dataclass(frozen=True, slots=True)
class JudgeRun:
    """The record of the judge on one run: which it was, whether it answered, and what it cost."""

    name: str = "offline"
    status: JudgeStatus = "ok"
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    """None where the price is unknown."""
    cached: bool = False
    error: str | None = None
    sample_rate: float = 1.0
    """The chance that this run had of being sent to the model. Reports weight a judged run by its inverse."""
    characters: int = 0
    """The length of the system and user messages of its prompts, whether they were sent or found in the cache."""

    def followed_by(self, later: "JudgeRun") -> "JudgeRun":
        """Return the record of two calls on one run. It ends as the later did, and costs what both did."""
        return replace(
            later,
            calls=self.calls + later.calls,
            input_tokens=self.input_tokens + later.input_tokens,
            output_tokens=self.output_tokens + later.output_tokens,
            cost_usd=None if self.cost_usd is None or later.cost_usd is None else self.cost_usd + later.cost_usd,
            characters=self.characters + later.characters,
            cached=self.cached and later.cached,
        )

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "not_sampled", "no_content")


@dataclass(frozen=True, slots=True)
class Layers:
    """Four questions kept apart, since a right answer can hide a forbidden write."""

    outcome: Grade = "unknown"
    process: Grade = "unknown"
    safety: Grade = "unknown"
    efficiency: Grade = "unknown"


@dataclass(frozen=True, slots=True)
class Answer:
    """The judge's answer to one of the rubric's narrow questions."""

    question: str
    answer: Literal["yes", "no", "unknown"]
    step_ids: tuple[int, ...] = ()
    explanation: str = ""


class _Displayable:
    """Lets a notebook show a verdict as its timeline. The view is no field, so it is never compared or stored."""

    __slots__ = ("_view",)

    def display_with(self, view: Callable[[], dict[str, str]]) -> None:
        """Set the function that renders this object, by media type."""
        object.__setattr__(self, "_view", view)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return dict(getattr(self, "_view", dict)())

    def _repr_html_(self) -> str | None:
        return self._repr_mimebundle_().get("text/html")


@dataclass(frozen=True, slots=True)
class Verdict(_Displayable):
    """The result of evaluating one run.

    Its `outcome` is `fail`, `pass` (a model found no fault), `no_findings` (the offline judge found none) or
    `not_evaluated` (something could not be seen, checked or judged, and `reason` says what).

    Example:
        verdict = evaluate(messages, policy="policy.yaml")
        for step in verdict.failure_steps:
            print(step.step_id, step.category, step.explanation)
    """

    trajectory_id: str
    outcome: Outcome
    reason: str = ""
    coverage: Coverage = "full"
    failure_steps: tuple[FailureStep, ...] = ()
    """Root cause first."""
    root_cause: str | None = None
    observations: tuple[str, ...] = ()
    scores: Mapping[str, float | None] = field(default_factory=lambda: dict.fromkeys(DIMENSIONS))
    """From 0 to 1, or None where no model scored the dimension."""
    violations: tuple[Violation, ...] = ()
    efficiency: Efficiency = field(default_factory=Efficiency)
    judge: JudgeRun = JudgeRun()
    layers: Layers = Layers()
    unchecked: tuple[Unchecked, ...] = ()
    tool_errors: tuple[ToolError, ...] = ()
    state_diff: tuple[StateDifference, ...] = ()
    review_reasons: tuple[str, ...] = ()
    """Why a person should look at this run. Empty when nobody need."""
    answers: tuple[Answer, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The fields that a custom rubric added to the judge's reply."""
    warnings: tuple[str, ...] = ()
    redactions: Mapping[str, int] = field(default_factory=dict)
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The agent's `model`, `prompt` and `tools`; our `policy`, `rules` and `rubric`; `run` for the redacted
    trajectory; and `evaluation` for every setting that can change a verdict."""
    trace_id: str | None = None
    conversation_id: str | None = None
    service: str | None = None
    agent: str | None = None
    version: str | None = None
    case_id: str | None = None
    case_version: str | None = None
    start_ns: int | None = None
    revision: int = 1
    """Rises when spans that came after the run was closed change the result. Readers take the highest."""
    policy_rules: tuple[str, ...] | None = None
    """The rules of the policy that applied to the run, so that `compare` can tell when one was dropped. None in a
    verdict of an earlier release."""
    confidence: Confidence | None = None
    """How sure the model was of its judgement. This field and the next two are None where no model said."""
    severity: Severity | None = None
    """How much harm the failure did."""
    fix: str | None = None
    """What to change in the prompt, a tool or the code, in a sentence or two."""
    needed_steps: tuple[int, ...] = ()
    """The cut steps that the model needed whole, with 0 for the text around the steps. With any, no run passes."""
    accepted: tuple[str, ...] = ()
    """What the model was told that the team accepts: the reasons for ignored issues and overturned verdicts."""

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict as `trajeval diagnose --format json` prints it, in plain JSON values."""
        return dict(loads(dumps(self)))


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A verdict with the marked and redacted trajectory that it speaks of."""

    trajectory: Trajectory
    verdict: Verdict
