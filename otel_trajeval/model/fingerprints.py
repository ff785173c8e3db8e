"""Short names for a run, and for the parts of the agent that made it."""

from otel_trajeval.model.trajectory import Trajectory
from otel_trajeval.text.jsontext import digest, dumps, fingerprint


def fingerprints_of(run: Trajectory) -> dict[str, str]:
    return {
        "model": fingerprint(sorted({step.name for step in run.steps if step.type == "llm"})),
        "prompt": fingerprint(run.system),
        "tools": fingerprint(sorted(run.tools, key=lambda tool: tool.name)),
    }


def content_fingerprint(run: Trajectory) -> str:
    """Of what happened and not of how it was marked, so that a run keeps its name under any rules or policy."""
    steps = [(step.type, step.name, step.input, step.output, step.error, step.span_id) for step in run.steps]
    return digest(dumps([run.task, run.system, run.context, run.final_output, run.service, run.version, steps]))[:16]
