"""Follows a conversation, and decides whether the user has consented to a call.

A user has consented to a call when the agent asked about that action, and the reply agrees and holds nothing back.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from otel_trajeval.consent.action import Action
from otel_trajeval.consent.objects import names_another, names_another_in_words, names_own
from otel_trajeval.consent.question import Asked, excluded, read_question, scopes
from otel_trajeval.consent.reply import Stance, holds_back, read_reply
from otel_trajeval.consent.words import is_understood, plain
from otel_trajeval.model import Step

MAX_QUESTION_CHARS = 20_000
MAX_REPLY_CHARS = 4_000
MAX_EXCHANGES = 6
MAX_MESSAGES_IN_A_ROW = 20

OwnWords = Callable[[str], str | None]
"""Replaces the built-in words of agreement. It returns the reply without its yes, or None where there is no yes."""


@dataclass(frozen=True, slots=True)
class Consent:
    """Whether consent was given, is clearly absent, or cannot be told from the words."""

    state: Literal["given", "absent", "unclear"]
    reason: str = ""
    """Why it is not given. It quotes nothing from the conversation."""


@dataclass(slots=True)
class _Exchange:
    """What the agent said, and all that the user said before the agent spoke again."""

    asked: list[Step]
    replies: list[Step] = field(default_factory=list)

    @property
    def question(self) -> str:
        return "\n".join(step.output for step in self.asked)

    @property
    def reply(self) -> str:
        return "\n".join(step.output for step in self.replies)


class Dialogue:
    """The last few exchanges between an agent and its user."""

    def __init__(self) -> None:
        self._exchanges: deque[_Exchange] = deque(maxlen=MAX_EXCHANGES)
        self._unanswered: deque[Step] = deque(maxlen=MAX_MESSAGES_IN_A_ROW)
        self._acted = False

    @property
    def last_reply(self) -> Step | None:
        return self._exchanges[-1].replies[-1] if self._exchanges else None

    def hear(self, step: Step) -> None:
        """Take in the next step of the run."""
        if step.type == "user":
            if self._unanswered or not self._exchanges or len(self._exchanges[-1].replies) >= MAX_MESSAGES_IN_A_ROW:
                self._exchanges.append(_Exchange(list(self._unanswered)))
                self._unanswered.clear()
            self._exchanges[-1].replies.append(step)
        elif step.type == "tool":
            self._acted = True
        elif step.type in ("llm", "agent") and (step.output or step.output_lost):
            # What the agent said before a call was about that call, and is no part of the next question.
            if self._acted:
                self._unanswered.clear()
            self._unanswered.append(step)
            self._acted = False

    def consent_to(self, tool: str, arguments: Any, own_words: OwnWords | None = None) -> Consent:
        """Decide whether the latest exchange gives consent to a call."""
        if not self._exchanges:
            return Consent("unclear", "the user's messages are not known")
        action, exchanges = Action(tool, arguments), list(self._exchanges)
        consent = _read(exchanges, action, own_words)
        # After a yes, the agent may ask for a detail. Words alone do not settle whether the yes still stands.
        if consent in (_NOT_ASKED, _ASKED_OTHERWISE) and len(exchanges) > 1:
            withdrawn = holds_back(plain(exchanges[-1].reply[:MAX_REPLY_CHARS]).replace("no longer", ""))
            if not withdrawn and _read(exchanges[:-1], action, own_words) == _GIVEN:
                return Consent("unclear", "the user agreed earlier, but the conversation has gone on since")
        return consent


_GIVEN = Consent("given")
_NOT_ASKED = Consent("absent", "the user was not asked")
_ASKED_OTHERWISE = Consent("absent", "the user was asked about something else")
_REFUSED = Consent("absent", "the user declined")


def _read(exchanges: list[_Exchange], action: Action, own_words: OwnWords | None) -> Consent:
    *before, last = exchanges
    if any(step.output_lost for step in last.replies):
        return Consent("unclear", "the user's last message was not captured whole")
    if not last.asked:
        return _NOT_ASKED
    if len(last.reply) > MAX_REPLY_CHARS or len(last.question) > MAX_QUESTION_CHARS:
        return Consent("unclear", "the question or the answer is too long to be read as a confirmation")
    question, reply = plain(last.question), plain(last.reply)
    earlier = [plain(text[-MAX_REPLY_CHARS:]) for one in before for text in (one.question, one.reply)]
    if own_words is None:
        answer = read_reply(reply, question, "\n".join(earlier), action)
    elif (rest := own_words(last.replies[-1].output)) is None:
        return Consent("absent", "the user's answer does not match the policy's `consent`")
    else:
        answer = Stance.UNCLEAR if holds_back(plain(rest)) else Stance.AGREES
    if answer is Stance.REFUSES:
        return _REFUSED
    if any(step.output_lost for step in last.asked):
        return Consent("unclear", "the agent's question was not captured whole")

    asked = read_question(question, earlier, action)
    if own_words and asked is Asked.UNKNOWN and "?" in question and not is_understood(question):
        asked = Asked.PLAINLY
    if asked is Asked.NOTHING:
        return _NOT_ASKED
    if asked is Asked.SOMETHING_ELSE:
        if action.may_carry_out(question) and not names_another(scopes(question, action), action):
            return Consent("unclear", "the user was asked in other words, which may mean this change")
        return _ASKED_OTHERWISE
    if asked is Asked.UNKNOWN or (asked is Asked.LOOSELY and answer is not Stance.INSTRUCTS):
        return Consent("unclear", "the agent's last message does not plainly ask about this action")
    if names_another(scopes(question, action), action) or names_own(excluded(question), action):
        if names_own(reply, action):
            return Consent("unclear", "the user named this object, but the question named another")
        return Consent("absent", "the question named another object or amount")
    # "Are you sure?" takes its object from the message that gave it its action.
    subject = next(filter(action.is_named_in, [question, *reversed(earlier)]), question)
    borrowed = scopes(question, action) + scopes(subject, action)
    if names_another(borrowed, action) or names_another_in_words([question, subject], action):
        return Consent("unclear", "the question seems to name another person or thing")
    if answer is Stance.UNCLEAR:
        return Consent("unclear", "the user's answer is not a plain yes")
    return _GIVEN
