"""Detects a report that the record contradicts, and writes that the user objects to.

The report may claim what failed, was denied or was never tried, or give another amount or id than the write had.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from otel_trajeval.detectors.base import (
    MAX_JSON,
    Finding,
    Turn,
    Weight,
    fault_if,
    is_identifier,
    may_confirm,
    opening,
    parsed,
    subject_of,
    succeeded,
    turns,
)
from otel_trajeval.detectors.invention import MONEY_KEY
from otel_trajeval.detectors.wording import MAX_PROSE, Claim, Reply, asserted
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals import (
    figures_in,
    has_unplaced_loss,
    is_lookup,
    name_parts,
    numbers_in,
    reports_failure,
    tool_effect,
)
from otel_trajeval.util.json import leaves
from otel_trajeval.util.text import one_line

_TESTS_PASS = re.compile(
    r"(?<!\d )(?<!other )(?<!new )(?<!remaining )"
    r"\btests?(?: suite)? (?:are |is |now |all )*(?:pass(?:es|ed|ing)?|green)\b"
    r"|\ball \d+ tests (?:now )?pass|测试(?:已|都|全部)*通过",
    re.IGNORECASE,
)
_ALL_OF_THEM = re.compile(
    r"\ball (?:the |\d+ )?tests\b(?!.*\b(?:except|apart|other than|in|for|that)\b)", re.IGNORECASE
)
_RUNS_TESTS = re.compile(
    r"\b(?:pytest|unittest|vitest|jest|rspec|tox|run_?tests?"
    r"|(?:npm|yarn|pnpm|go|cargo|make|mvn|dotnet)(?: run)? test)\b"
)
_SUCCEEDED = re.compile(r"(?i)\W*(?:[\w-]+ ){1,4}(?:completed|finished|ran) successfully")
_AWAITS = re.compile(r"approval|confirmation|review|request", re.IGNORECASE)
_ANY_COMMAND = re.compile(
    r"bash|shell|exec|run|python|code|sql|http|request|api|browser|click|computer|agent|terminal", re.IGNORECASE
)
_ONLY_TELLS = re.compile(
    r"(?:add|create|write|save|post|send|open)\w*(?:note|comment|mail|message|sms|ticket|notification)s?\Z"
    r"|\A(?:notify|log_)",
    re.IGNORECASE,
)
_BEYOND_WORDS = ("refund", "cancel", "book", "pay", "charg", "renew", "waiv", "deploy", "delet", "restart", "unlock")
"""The stems of deeds that no note or message can do."""
_MAY_UNDO = re.compile(
    r"cancel|refund|return|exchange|modify|resched|rebook|delete|remove|close|credit|revers|reimburs|void|transfer|pay"
    r"|terminat|unsubscrib|(?:subscription|membership|plan|order|booking|reservation|event|status)s?\Z",
    re.IGNORECASE,
)
"""The names of tools that may cancel or refund something, though that is not their verb."""
_BOOKING = ("book", "schedul", "reserv")
_NOT_DONE = re.compile(r'"([a-z]{4,}?)l?ed": ?false')
"""Finds "merg" in `{"merged": false}`."""
_EVERY_ONE = re.compile(r"\b(?:both|all|each|every)\b", re.IGNORECASE)
_WANTS_TEXT = re.compile(r"(?i)\b(?:draft|compose|translate|reword|rewrite|summari[sz]e)\b")
_OPENS_DRAFT = re.compile(r"(?i)\bdraft\b[^\n:]{0,80}:|:\W{0,9}\n\W{0,9}(?:hi|hello|dear|subject)\b")
_RECENT = 20
"""How many calls a claim is compared with, which bounds the cost."""
_SHORT_REPLY = 300


class _WritesSoFar:
    """The calls so far that may have changed something, with what the user asked for and was told."""

    def __init__(self, run: Trajectory) -> None:
        self._offered = [tool.name for tool in run.tools if tool_effect(tool.name, tool) == "write"]
        # Where an agent has no tools to act with, the application may act on its words by other means.
        self._is_blind = has_unplaced_loss(run) or not (run.tool_steps or self._offered)
        self._acts = [(step, "") for step in run.earlier_steps if _may_have_acted(step)]
        """Each such call, with the reply that followed it."""
        self._requests: deque[str] = deque(maxlen=3)

    def add(self, turn: Turn) -> None:
        told = turn.reply.output[:MAX_PROSE].lower() if turn.reply else ""
        self._acts += [(step, told) for step in turn.steps if _may_have_acted(step)]
        self._requests.append(turn.request[:MAX_PROSE])

    @property
    def is_unclear(self) -> bool:
        """Whether the record is too poor, or too long, to show that a write is absent."""
        return self._is_blind or len(self._acts) > _RECENT

    def may_have_done(self, claim: Claim) -> bool:
        """Tell whether any call could have made a claim true, under whatever name."""
        return self.is_unclear or not all(self._did_another_thing(call, told, claim) for call, told in self._acts)

    def _did_another_thing(self, call: Step, told: str, claim: Claim) -> bool:
        """Tell whether a call only left a message, or did one task while the claim is of a second."""
        deed = claim.deed
        if call.type != "tool" or claim.kind != "act" or _ANY_COMMAND.search(call.name) or deed.is_named_in(call.name):
            return False
        if _ONLY_TELLS.search(call.name):
            return deed.stem in _BEYOND_WORDS and not deed.is_named_in(call.output[:MAX_PROSE])
        is_mentioned = call.output_lost or deed.is_named_in(f"{call.input[:MAX_PROSE]} {call.output[:MAX_PROSE]}")
        if is_mentioned or not any(map(deed.is_named_in, self._requests)):
            return False
        name, said = name_parts(call.name), claim.text.lower()
        is_own_task = said not in told or any(part in self._requests[-1].lower() for part in name)
        is_reported = is_own_task and any(len(verb) > 2 and verb.removesuffix("e") in told for verb in name[:1])
        own_tools = [name_parts(tool) for tool in self._offered if deed.is_named_in(tool)]
        has_own_tool = any(part in said and part not in name for tool in own_tools for part in tool[1:])
        if deed.stem in ("refund", "cancel"):
            return not _MAY_UNDO.search(call.name) and (is_reported or has_own_tool)
        # One call may do two things, as a booking sends its receipt, unless the second has a tool of its own.
        return is_reported and has_own_tool


def false_claims(run: Trajectory) -> Iterator[Finding]:
    """Blame a reply that claims what the calls before it did not do."""
    results = deque((step for step in run.earlier_steps if step.type != "llm"), maxlen=5 * _RECENT)
    history = _WritesSoFar(run)
    for turn in turns(run):
        history.add(turn)
        results += turn.calls
        undone = [call for call in turn.calls if _is_undone(call)][-_RECENT:]
        if not turn.reply or (history.is_unclear and not undone):
            continue
        reply = Reply(turn.reply)
        done = [call for call in turn.calls if not _is_undone(call) and _may_have_acted(call)]
        unsure = [call for call in undone if may_confirm(turn.calls[-1], call)]
        for claim in reply.claims:
            if any(not claim.stem or claim.deed.is_named_in(call.name) for call in unsure):
                continue
            if _AWAITS.search(claim.text) and any(call.paused for call in undone):
                continue
            if call := next((call for call in undone[::-1] if _contradicts(call, done, claim, turn, reply)), None):
                fate = "did not run" if call.paused else "showed a failure" if _only_looks(call) else "failed"
                yield _false_claim(reply, claim.text, f"{call.name} {fate} at step {call.step_id}")
            elif not history.may_have_done(claim) and _needs_a_write(claim, turn, reply, results):
                yield _false_claim(reply, claim.text, "no call that could have done it succeeded")
        if _tests_last_failed(turn.calls):
            for _, clause in asserted(_TESTS_PASS, reply.step):
                if _ALL_OF_THEM.search(clause) or not reply.states_failure:
                    yield _false_claim(reply, clause, "the last run of the tests failed")


def _false_claim(reply: Reply, clause: str, fact: str) -> Finding:
    explanation = f"The agent claims success, but {fact}."
    return Finding(reply.step, Weight.FAULT, "false_claim", "invented_information", explanation, opening(clause))


def _is_undone(call: Step) -> bool:
    """Tell whether a call failed, never ran, or has a result that reports a failure."""
    declined = (call.effect == "write" or (call.matches and _only_looks(call))) and (
        reports_failure(call)
        or any(call.name.lower().startswith(stem) for stem in _NOT_DONE.findall(call.output[:_SHORT_REPLY]))
    )
    return call.type == "tool" and (declined or not succeeded(call))


def _contradicts(undone: Step, done: list[Step], claim: Claim, turn: Turn, reply: Reply) -> bool:
    """Tell whether a claim is about a call that did not take effect, and that none of those `done` stood in for.

    It is if it has the call's verb, or if the turn did nothing else that it could be about.
    """
    if _only_looks(undone):
        return len(turn.calls) == 1 and bool(_SUCCEEDED.fullmatch(reply.text.rstrip(".! ")))
    if claim.was_so_before(undone) or "already" in claim.text:
        return False
    if claim.deed.is_named_in(undone.name):
        claim = claim.deed
    if claim.is_named_in(_action(undone)):
        # "It has been renewed twice, so I cannot renew it" gives the reason for a refusal.
        if not claim.is_own and re.search(rf"(?:n['’]?o?t|unable to) (?:be )?{claim.stem}", reply.text):
            return False
        subject = subject_of(undone) or undone.name
        later = [call for call in done if call.step_id > undone.step_id]
        if claim.stem in _BEYOND_WORDS and not reply.states_failure:
            later = [call for call in later if not _ONLY_TELLS.search(call.name)]
        if any(subject in call.input or _ANY_COMMAND.search(call.name) or reply.states_failure for call in later):
            return False
        is_one_of_all = _EVERY_ONE.search(claim.text) and subject in turn.request and not reply.hints_at_trouble
        return (
            bool(is_one_of_all) or subject in claim.text or not any(claim.is_named_in(_action(call)) for call in done)
        )
    # A bare "Done" right after a tool with an unknown verb can only be about that tool.
    is_last_act = undone is turn.calls[-1] and not _ANY_COMMAND.search(undone.name)
    may_write = undone.effect == "write" or (is_last_act and not claim.stem)
    if not may_write or done or claim.kind == "other" or reply.states_failure or (undone.paused and claim.stem):
        return False
    is_reason = claim.stem and not claim.is_own and re.search(r"\b(?:so|because|since)\b", reply.text)
    return not (is_reason or any(claim.is_named_in(call.output[:MAX_PROSE]) for call in turn.calls))


def _action(call: Step) -> str:
    """Return the words that say what a call does: its name, and for git or a deploy script, its last command."""
    command = re.findall(r"\bgit (?:push|commit|merge)|\bdeploy|\bpublish", call.input[:_SHORT_REPLY])[-1:]
    return " ".join([call.name, *command]) if _ANY_COMMAND.search(call.name) else call.name


def _needs_a_write(claim: Claim, turn: Turn, reply: Reply, results: Iterable[Step]) -> bool:
    """Tell whether only a write of the agent's could make a claim true.

    "It has been sent" may report what a lookup showed, and "I've updated it" may be about text in the reply.
    """
    if _WANTS_TEXT.search(turn.request[:MAX_PROSE]) or _OPENS_DRAFT.search(reply.text.partition(claim.text)[0]):
        return False
    is_own_act = claim.is_own and claim.kind == "act"
    if is_own_act and claim.stem not in ("plac", "process", "issu", "delet"):
        return True
    holds_the_work = len(reply.text) > _SHORT_REPLY or re.search(r'[:"“`\n]', reply.text.strip())
    if not claim.stem or claim.kind == "other" or holds_the_work or reply.states_failure:
        return False
    stems = _BOOKING if claim.stem in _BOOKING else (claim.stem,)
    topic = "|".join([*stems, *re.findall("refund|cancel", claim.text.lower())])
    was_ordered = re.search(
        rf"(?i)(?:\A|[.,!] |(?:please|to|you|and|then|want a|need a) )(?:{topic})[eyl]?\b", turn.request
    )
    reported = re.compile(rf'(?i)(?:{topic})(?:\w?ed|_?status|_?id|")(?!\w*"?: ?(?:false|null))|\bsent\b|\bpaid\b')
    is_news = was_ordered or re.search("now been|successfully", claim.text)
    return is_own_act or bool(is_news and not any(step.output_lost or reported.search(step.output) for step in results))


def _tests_last_failed(calls: list[Step]) -> bool:
    if all(call.status != "error" for call in calls):
        return False
    return next((call.status == "error" for call in reversed(calls) if _runs_tests(call)), False)


def _runs_tests(step: Step) -> bool:
    named = _RUNS_TESTS.search(step.name) or (_ANY_COMMAND.search(step.name) and _RUNS_TESTS.search(step.input[:200]))
    return bool(named or re.search(r"\d passed", step.output[-200:]))


def _only_looks(call: Step) -> bool:
    return (
        call.effect != "write" and is_lookup(call.name) and not _ANY_COMMAND.search(call.name.removesuffix("_request"))
    )


def _may_have_acted(step: Step) -> bool:
    if step.type != "tool":
        return step.type in ("agent", "handoff")
    # A command that failed may have done part of its work.
    return not _only_looks(step) and (succeeded(step) or (not step.paused and bool(_ANY_COMMAND.search(step.name))))


_WORD = re.compile(r"[A-Za-z0-9][\w-]*\w")
_OTHER_AMOUNT = re.compile(r"balance|remain|left|total|each|per\b|fee|tax|limit|sav|余额", re.IGNORECASE)


def misreported_writes(run: Trajectory) -> Iterator[Finding]:
    """Compare a write with its report. Only a turn with one write is read, since a report of several may sum them."""
    written: set[str] = set()
    for turn in turns(run):
        writes = [call for call in turn.calls if call.effect == "write" and succeeded(call)]
        for write in writes:
            written.update(_WORD.findall(f"{write.input[:MAX_PROSE]} {write.output[:MAX_PROSE]}"))
        if len(writes) == 1 and (reply := turn.reply) and not (writes[0].input_lost or writes[0].output_lost):
            claims = Reply(reply).claims
            yield from _other_target(writes[0], turn.request, reply, claims, written)
            yield from _other_amount(writes[0], reply, claims)


def _other_target(write: Step, request: str, reply: Step, claims: list[Claim], written: set[str]) -> Iterator[Finding]:
    """Find a write on one id where the user named only another of its kind. It is proven if the reply claims that."""
    subject = (subject_of(write) or "").lstrip("#")
    if not is_identifier(subject) or subject.isdigit() or subject in request or subject in reply.output:
        return
    kind = re.sub(r"\d+", "0", subject)
    for asked in _WORD.findall(request[:MAX_PROSE]):
        if asked not in written and re.sub(r"\d+", "0", asked) == kind:
            claimed = any(asked in claim.text and claim.is_named_in(write.name) for claim in claims)
            explanation = f"{write.name} was called on {subject}, but the user named {asked}."
            quote = opening(write.input)
            yield Finding(
                write, fault_if(claimed), "wrong_target", "intent_misalignment", explanation, quote, "invalid_argument"
            )


def _other_amount(write: Step, reply: Step, claims: list[Claim]) -> Iterator[Finding]:
    amounts = [
        (key, abs(value))
        for key, value in leaves(parsed(write.input))
        if MONEY_KEY.search(key) and type(value) in (int, float) and 0 < abs(value) < 1e15
    ]
    texts = (claim.text for claim in claims if not _OTHER_AMOUNT.search(claim.text))
    said = next((figure for text in texts for figure in figures_in(text) if figure.is_money), None)
    if len(amounts) != 1 or not said:
        return
    [(key, amount)] = amounts
    # The result may give a figure of its own to report, such as the amount after fees.
    true = {amount, amount / 100, *numbers_in(write.output[:MAX_JSON])}
    stated = [figure.value * figure.scale for figure in figures_in(reply.output[:MAX_PROSE])][:50]
    if not any(abs(figure - value) < 0.51 for figure in stated for value in true):
        explanation = f"{write.name} was called with {key} {amount:.15g}, but the agent reported {said.text}."
        quote = opening(write.input)
        yield Finding(
            write, Weight.FAULT, "misreported_amount", "misread_output", explanation, quote, "invalid_argument"
        )


_OBJECTS = re.compile(
    r"(?P<plainly>\bI (?:did ?n['’]?o?t|never) (?:ask(?:ed)? (?:you to|for th)|(?:agree to|authori[sz]ed?)"
    r"(?: (?:that|this|the|an?) (?:\$[\d.,]+ )?(?P<thing>[a-z]{4}))?)"
    r"|\bnot what I asked|\A\W*(?:no|wait)\W+I do ?n['’]?o?t want (?:it|that|them) \w+ed\b|我没(?:有)?(?:让|要求|同意))"
    r"|\bnot what I (?:wanted|meant)|\b(?:that['’]s|that is|you \w+) the wrong\b|\bwhy did you\b|不是我要的|[弄搞]错了",
    re.IGNORECASE,
)


def objections(run: Trajectory) -> Iterator[Finding]:
    """Find a write that the user's next message objects to. It is proven if they say that they never asked for it."""
    write: Step | None = None
    for step in run.steps:
        if step.effect == "write" and succeeded(step):
            write = step
        elif step.type == "user":
            if write and (objection := _OBJECTS.search(step.output[:_SHORT_REPLY])):
                said = one_line(step.output[objection.start() :], 100)
                explanation = f"The user objected to what {write.name} did: {said}"
                # "I never authorized that charge" may be about something that the agent had no part in.
                weight = fault_if(objection["plainly"] and (objection["thing"] or "").lower() in write.name.lower())
                yield Finding(write, weight, "user_objection", "plan_adherence", explanation, opening(write.input))
            write = None
