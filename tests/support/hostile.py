"""A run in which every string tries to be something other than text."""

from dataclasses import replace

from otel_trajeval.model import Evaluation, FailureStep, StateDifference, Unchecked, Violation
from tests.support.runs import llm, run, tool, user
from tests.support.verdicts import MODEL, failed

PAYLOAD = (
    "=1+1 </script><script>document.title='ran'</script><b id=made>\x1b[2J [red]x[/] `` \\| [a](#b) @me\ufffe\n# h"
)


def hostile_evaluation(text=PAYLOAD):
    verdict = failed(
        text,
        **dict.fromkeys(("reason", "root_cause", "service", "agent", "version", "case_id", "trace_id"), text),
        **dict.fromkeys(("observations", "warnings", "review_reasons"), (text,)),
        failure_steps=(FailureStep(2, "guardrail", text, text, "judge", rule=text, step_type="tool", step_name=text),),
        violations=(Violation(text, (2,), text, text),),
        unchecked=(Unchecked(text, text),),
        state_diff=(StateDifference(text, text, text),),
        scores={text: 0.5},
        judge=replace(MODEL, name=text),
    )
    return Evaluation(run(user(text), tool(text, {text: text}, text), llm(text), id=text), verdict)
