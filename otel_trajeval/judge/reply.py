"""The judge's reply, checked against the run. Model output is data: nothing in it is taken on trust."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from otel_trajeval.judge.prompt import CATEGORY_MEANINGS, ROLE_MEANINGS, Rubric, own_fields
from otel_trajeval.judge.request import JudgeError
from otel_trajeval.model import TOOL_ERROR_CLASSES, Answer, Confidence, FailureStep, Severity, Trajectory
from otel_trajeval.serialize import Serialized
from otel_trajeval.util.json import dumps
from otel_trajeval.util.text import ELLIPSIS, clip

MAX_TEXT = 1500
MAX_OBSERVATIONS = 10
_MAX_OBJECTS = 20
# Servers that cannot constrain their output leave a sentence, a code fence or the model's thinking around the JSON.
# The thinking has no opening tag where the server's template wrote it into the prompt.
_THINKING = re.compile(r"\A\s*(?:[^{`\s].*?</think>|<think>.*)", re.DOTALL)
_OBJECT = re.compile(r'\{\s*"')
# What models write in a field that they were asked to leave empty.
_NOTHING = re.compile(
    r"\W*(?:(?:none|null|n/?a|not applicable|nothing(?: went wrong)?|no (?:root cause|failure|error|issue|problem)s?)"
    r"(?: (?:was|were))?(?: (?:found|detected|identified|observed|occurred)(?: in [\w ]+)?)?"
    r"(?:\s*[^\w\s](?!\w).*|\s*\(.*|\s*))?",
    re.IGNORECASE | re.DOTALL,
)
_GAP = re.compile(rf"\.\.\.|{ELLIPSIS}")

ShapeT = TypeVar("ShapeT", bound=BaseModel)
_Text = Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(lambda text: clip(text, MAX_TEXT))]
_Label = Annotated[str, BeforeValidator(lambda label: str(label or "").strip().lower())]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value or []


class _ReplyStep(BaseModel):
    step_id: int
    role: _Label = ""
    category: _Label = ""
    explanation: _Text = ""
    evidence: _Text = ""
    tool_error: _Label = ""


class _ReplyAnswer(BaseModel):
    answer: Annotated[Literal["yes", "no", "unknown"], BeforeValidator(lambda label: str(label).lower())] = "unknown"
    step_ids: list[int] = Field(default_factory=list)
    explanation: _Text = ""


class _JudgeReply(BaseModel):
    failure_steps: list[_ReplyStep]
    root_cause: _Text = ""
    observations: Annotated[list[_Text], BeforeValidator(_listed)] = Field(default_factory=list)
    fix: Annotated[_Text, BeforeValidator(lambda text: text if isinstance(text, str) else "")] = ""
    severity: _Label = ""
    confidence: _Label = ""
    certain: bool | None = None
    needed_steps: list[int] | None = None
    scores: dict[str, float | None] = Field(default_factory=dict)
    answers: dict[str, _ReplyAnswer] = Field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Judgement:
    """What the model said of a run, after it has been checked against that run."""

    failure_steps: tuple[FailureStep, ...] = ()
    root_cause: str = ""
    observations: tuple[str, ...] = ()
    scores: Mapping[str, float | None] = field(default_factory=dict)
    answers: tuple[Answer, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    confidence: Confidence | None = None
    severity: Severity | None = None
    fix: str | None = None
    needed_steps: tuple[int, ...] = ()
    """The cut steps that the model needs whole in order to decide."""
    doubts: tuple[str, ...] = ()
    """Reasons not to rely on it."""
    accepted: tuple[str, ...] = ()
    """What the model had been told that the team accepts."""


def read_reply(text: str, trajectory: Trajectory, shown: Serialized, rubric: Rubric, *, max_steps: int) -> Judgement:
    """Parse a reply, and check its steps, quotes and scores against the run. Raises JudgeError if it is of no use."""
    given, spelling = _json_object(text, _JudgeReply)
    if spelling != text.strip() and spelling in shown.text:
        raise JudgeError("invalid_reply", "the only JSON in the reply is a quote from the run")
    extra = _checked_fields(given, own_fields(rubric))
    reply = _validated(_JudgeReply, {name: value for name, value in given.items() if name not in extra})
    # A cited step that does not exist is dropped, and the reply stands if another one is real.
    real: dict[int, _ReplyStep] = {}
    for blame in sorted(reply.failure_steps, key=lambda blame: blame.role != "root_cause"):
        if trajectory.step(blame.step_id):
            real.setdefault(blame.step_id, blame)
    if reply.failure_steps and not real:
        cited = reply.failure_steps[0].step_id
        raise JudgeError("invalid_reply", f"the reply cited no real step: step {cited} of {len(trajectory.steps)}")
    steps = tuple(_failure_step(blame, shown) for blame in list(real.values())[:max_steps])
    scores = {name: _score(reply.scores.get(name)) for name in rubric.dimensions}
    needed_steps = tuple(sorted(shown.cut & set(reply.needed_steps or ())))
    if not (steps or needed_steps) and _describes_a_failure(reply, scores):
        raise JudgeError("invalid_reply", "the reply described a failure, and cited no step")
    return Judgement(
        failure_steps=steps,
        root_cause=reply.root_cause if steps else "",
        observations=tuple(filter(None, reply.observations))[:MAX_OBSERVATIONS],
        scores=scores,
        answers=tuple(_answer(name, reply.answers.get(name, _ReplyAnswer()), trajectory) for name in rubric.questions),
        extra=extra,
        confidence=_confidence(reply),
        severity=next((known for known in get_args(Severity) if steps and known == reply.severity), None),
        fix=(reply.fix.strip() or None) if steps else None,
        needed_steps=needed_steps,
        doubts=tuple(_doubts(reply, steps, scores, trajectory, shown)),
    )


def parse_reply(shape: type[ShapeT], text: str) -> ShapeT:
    """Parse a model's JSON reply into `shape`. Raises JudgeError."""
    return _validated(shape, _json_object(text, shape)[0])


def _json_object(text: str, shape: type[BaseModel]) -> tuple[dict[str, Any], str]:
    """Return the one JSON object in a reply that has keys of `shape`, and its spelling there.

    A reply with two is refused, since one may be a draft, or a verdict that was planted in the run.
    """
    if not text.strip():
        raise JudgeError("invalid_reply", "the reply was empty")
    found = list(islice(_objects(_THINKING.sub("", text)), _MAX_OBJECTS + 1))
    if not found:
        raise JudgeError("invalid_reply", "the reply is not JSON")
    # The sentence around the reply may quote a call's arguments or its result.
    fitting = [one for one in found if one[0].keys() & shape.model_fields.keys()] or found
    if len(fitting) > 1 or len(found) > _MAX_OBJECTS:
        raise JudgeError("invalid_reply", "the reply holds more than one JSON object")
    return fitting[0]


def _objects(text: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each outermost JSON object in a text, with its spelling. A broken one, maybe a verdict, is refused."""
    end = 0
    while opening := _OBJECT.search(text, end):
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, opening.start())
            # Writing it out again replaces lone surrogates, wherever in the reply they are.
            value = json.loads(dumps(value))
        except (ValueError, RecursionError):
            raise JudgeError("invalid_reply", "the reply is not JSON") from None
        yield value, text[opening.start() : end]


def _validated(shape: type[ShapeT], value: Mapping[str, Any]) -> ShapeT:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its top level"
        raise JudgeError(
            "invalid_reply", f"the reply does not fit the schema at {place:.80}: {problem['msg']}"
        ) from None


def _describes_a_failure(reply: _JudgeReply, scores: Mapping[str, float | None]) -> bool:
    """Whether the reply says that the run failed. A slip that it calls harmless and scores well is no failure."""
    scored = [score for score in scores.values() if score is not None]
    goal = scores.get("goal")
    if reply.root_cause.strip() and (sum(scored) < len(scored) / 2 or (goal is not None and goal < 0.5)):
        return True
    if reply.severity:
        return reply.severity != "low" and not _NOTHING.fullmatch(reply.severity)
    return not _NOTHING.fullmatch(reply.root_cause)


def _confidence(reply: _JudgeReply) -> Confidence | None:
    if reply.confidence == "low" or reply.certain is False:
        return "low"
    return "high" if reply.confidence == "high" or reply.certain else None


def _failure_step(blame: _ReplyStep, shown: Serialized) -> FailureStep:
    return FailureStep(
        step_id=blame.step_id,
        category=next((known for known in CATEGORY_MEANINGS if known == blame.category), "inconclusive"),
        explanation=blame.explanation,
        evidence=blame.evidence,
        source="judge",
        verified=_is_quoted(blame.evidence, shown.text),
        tool_error=next((known for known in TOOL_ERROR_CLASSES if known == blame.tool_error), None),
        role=next((known for known in ROLE_MEANINGS if known == blame.role), None),
    )


def _is_quoted(quote: str, text: str) -> bool:
    """Whether the quote is in the text, apart from spacing. An ellipsis in it may skip ahead."""
    pieces = [piece for part in _GAP.split(quote) if (piece := " ".join(part.split()))]
    text, position = " ".join(text.split()), 0
    for piece in pieces:
        position = text.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return bool(pieces)


def _score(score: float | None) -> float | None:
    return score if score is not None and 0 <= score <= 1 else None


def _answer(question: str, given: _ReplyAnswer, trajectory: Trajectory) -> Answer:
    step_ids = tuple(dict.fromkeys(step_id for step_id in given.step_ids if trajectory.step(step_id)))
    answer = "unknown" if given.step_ids and not step_ids else given.answer
    return Answer(question, answer, step_ids, given.explanation)


def _checked_fields(given: Mapping[str, Any], schemas: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the fields that a custom rubric added, each checked against its schema."""
    if not schemas:
        return {}
    from jsonschema import Draft202012Validator

    for name, schema in schemas.items():
        if name not in given or not Draft202012Validator(schema).is_valid(given[name]):
            raise JudgeError("invalid_reply", f"the reply's {name} is missing or does not fit the rubric's schema")
    return {name: given[name] for name in schemas}


def _doubts(
    reply: _JudgeReply,
    steps: tuple[FailureStep, ...],
    scores: Mapping[str, float | None],
    trajectory: Trajectory,
    shown: Serialized,
) -> Iterator[str]:
    """List the reasons to doubt the outcome or the root cause. A flaw in a lesser part is not worth a person's time."""
    if _confidence(reply) == "low":
        yield "The judge found the evidence ambiguous."
    if unreal := [blame.step_id for blame in reply.failure_steps if not trajectory.step(blame.step_id)]:
        yield f"The judge also cited step {unreal[0]}, which does not exist."
    if steps:
        root = steps[0]
        if not root.verified:
            yield f"The judge's quote for step {root.step_id} is not in the text that it was shown."
        elif not _is_quoted(root.evidence, shown.steps.get(root.step_id, "")):
            yield f"The judge's quote for step {root.step_id} comes from elsewhere in the run."
        return
    if reply.needed_steps:
        yield "The judge asked to see more of the run before it could decide."
    deciding = [scores["goal"]] if "goal" in scores else scores.values()
    if any(score is not None and score < 0.5 for score in deciding):
        yield "The judge gave a low score, and named no failing step."
