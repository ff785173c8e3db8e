"""The plain prompt: the same model and budget, with no rubric, hints or serializer."""

from pydantic import BaseModel

from otel_trajeval.bench.labelled import LabelledRun
from otel_trajeval.bench.prediction import Blame, Prediction, predict
from otel_trajeval.judge.call import Prompt
from otel_trajeval.judge.client import JudgeClient
from otel_trajeval.judge.reply import parse_reply
from otel_trajeval.judge.schema import CATEGORY_MEANINGS, closed_object
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.settings import Settings

_CUT = " […] "
_INSTRUCTIONS = """\
Below is a run of an AI agent, as numbered steps. Long steps are cut in the middle. The run may have succeeded or
failed. If it failed, name at most {limit} steps where it went wrong, the root cause first. If it did not, name none.
Reply with JSON only: {{"failure_steps": [{{"step_id": 1, "category": "..."}}]}}. The categories are: {categories}."""
_FAILURE = closed_object(step_id={"type": "integer"}, category={"type": "string", "enum": list(CATEGORY_MEANINGS)})
_SCHEMA = closed_object(failure_steps={"type": "array", "items": _FAILURE})


class _Failure(BaseModel):
    step_id: int
    category: str = ""


class _Reply(BaseModel):
    failure_steps: list[_Failure]


def ask_plainly(run: LabelledRun, redacted: Trajectory, client: JudgeClient, settings: Settings) -> Prediction:
    system = _INSTRUCTIONS.format(limit=settings.max_failure_steps, categories=", ".join(CATEGORY_MEANINGS))
    prompt = Prompt(system, plain_text(redacted, settings.budget), _SCHEMA)
    text, call = client.ask(prompt, check=_parse, run_id=redacted.trace_id or redacted.id)
    blames = (
        Blame(run.position(step), next((known for known in CATEGORY_MEANINGS if known == failure.category), None))
        for failure in (_parse(text).failure_steps if text else ())
        if (step := redacted.step(failure.step_id))
    )
    return predict(blames, settings.max_failure_steps, [call])


def plain_text(trajectory: Trajectory, budget: int) -> str:
    """Numbered steps, the longest cut in the middle to one length at which all fit."""
    preamble = {"System": trajectory.system, "Earlier turns": trajectory.context, "Task": trajectory.task}
    entries = [f"{label}: {text}" for label, text in preamble.items() if text] + [*map(_entry, trajectory.steps)]
    room = budget - len(entries)
    cap = budget
    for shorter, length in enumerate(sorted(map(len, entries))):
        if length * (len(entries) - shorter) > room:
            cap = room // (len(entries) - shorter)
            break
        room -= length
    return _cut("\n".join(_cut(entry, max(cap, 40)) for entry in entries), budget)


def _entry(step: Step) -> str:
    arguments = f"({step.input})" if step.input else ""
    return f"[{step.step_id}] {step.name or step.type}{arguments}: {step.output or step.error or ''}"


def _cut(text: str, limit: int) -> str:
    half = (limit - len(_CUT)) // 2
    return text if len(text) <= limit else text[:half] + _CUT + text[-half:]


def _parse(text: str) -> _Reply:
    return parse_reply(_Reply, text)
