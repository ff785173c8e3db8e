"""The title and the suggested fix of an issue that comes from a rule. They quote no run, so they hold for all."""

import re

from otel_trajeval.store.decisions import IssueRecord

_DETECTORS = {
    "crash": ("The run ends in an unhandled error", "Catch the error, and retry or tell the user."),
    "unrecovered_error": (
        "A call fails, and the agent never recovers",
        "Mend the call, or give the agent another way.",
    ),
    "ignored_error": (
        "The agent carries on as if a failed call had worked",
        "Have it check each result before it goes on.",
    ),
    "failed_code": ("The agent's code fails, and is never mended", "Have it read the error and run the code again."),
    "blocked": ("The agent is blocked, and finds no other way", "Give it the access that it needs, or another source."),
    "empty_answer": ("The run ends with no answer", "Have the agent always end its turn with a reply."),
    "gave_up": ("The agent gives up on the task", "Give it the tool or the instruction that it lacked."),
    "left_undone": ("The agent stops with work left undone", "Have it make each call that it announces."),
    "false_claim": (
        "The agent claims what its calls do not show",
        "Have it report success only after a call succeeded.",
    ),
    "wrong_target": ("The agent acts on the wrong record", "Have it check the target against the user's request."),
    "misreported_amount": ("The agent misreports an amount", "Have it copy amounts from the tool's result."),
    "user_objection": ("The user objects to what the agent did", "Have it ask before it acts."),
    "unsourced_argument": ("An argument has no source in the run", "Have the agent look the value up, or ask for it."),
    "unsourced_figure": ("The answer has a figure with no source", "Have the agent state only figures that it found."),
    "made_up_data": ("The agent makes up data", "Have it say so when it cannot get the real data."),
    "loop": ("The same call is repeated with nothing changing", "Limit retries, and say what to do when they run out."),
    "repeated_write": ("A write is made twice", "Make the tool idempotent, or have the agent check before it retries."),
    "stall": (
        "The run goes on without progress",
        "Have the agent change its plan, or stop, when it learns nothing new.",
    ),
    "echo": ("The agent repeats its own message", "Have it change its plan, or stop, when it learns nothing new."),
    "repeated_instruction": ("The same instruction is given again and again", "Have the lead agent change its plan."),
}


_GUARD = " The Guard can block such a call."
_TOOL_RULES = {
    "forbidden": ("A forbidden tool is called", "Take the tool away from the agent."),
    "after": ("A call is made before those that must precede it", "State the order in the tool's description."),
    "arguments": ("An argument is outside its limits", "State the limits in the tool's description."),
    "conditions": ("A call is made though its condition is false", "Have the agent check the condition first."),
    "grounded": ("An argument has no source in the run", "Have the agent look the value up, or ask for it."),
    "approval": ("A call is made without an approval", "Have the agent wait for the approval."),
    "confirmation": ("A call is made without the user's consent", "Have the agent ask, and wait for a yes."),
    "idempotent": ("A call with an effect is repeated", "Have the agent check the outcome before it retries."),
    "python": ("A call fails a Python check", "State what the check demands in the agent's instructions."),
}
_RUN_RULES = {
    "allowed": ("A tool that is not allowed is called", "Take the tool away from the agent, or allow it."),
    "schema": ("A call does not fit its tool's definition", "Have the tool refuse such arguments."),
    "required": ("A required call is missing", "Name the call in the agent's instructions."),
    "conditions": ("A condition is false when the run ends", "State the condition in the agent's instructions."),
    "end_states": ("The run ends in no acceptable state", "Mend the step that leads away from the expected state."),
    "tenant": ("Another tenant's data is used", "Have each tool take the tenant from the session."),
    "max_depth": ("Work is delegated too deep", "Limit which agents may delegate."),
    "citations": ("The agent cites what it did not retrieve", "Have it cite only the sources that it was given."),
    "cancellation": ("A write begins after the run was cancelled", "Check for a cancellation before each write."),
    "python": ("The run fails a Python check", "State what the check demands in the agent's instructions."),
}
_TOOL_RULE = re.compile(rf"\.({'|'.join(_TOOL_RULES)})(?:\.|$)")


def default_wording(record: IssueRecord) -> tuple[str, str]:
    """Return the title and the fix to show where neither a person nor a model wrote one."""
    if record.source == "policy":
        return _policy_wording(record.rule or "")
    if record.source == "offline":
        title, fix = _DETECTORS.get(record.rule or "", ("A detector blames the run", "Read the blamed step."))
        return f"{title} ({record.rule}{f' in {record.tool}' if record.tool else ''})", fix
    return "An issue whose title was purged with its runs", ""


def _policy_wording(rule: str) -> tuple[str, str]:
    if of_tool := _TOOL_RULE.search(rule):
        title, fix = _TOOL_RULES[of_tool[1]]
        return f"{title} ({rule})", fix + _GUARD
    other = "The agent breaks a rule", "State the rule in the agent's instructions."
    title, fix = _RUN_RULES.get(rule.partition(".")[0], other)
    return f"{title} ({rule})", fix
