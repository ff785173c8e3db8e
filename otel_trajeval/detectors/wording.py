"""Reads what an agent tells its user: whether it claims to have done something, and whether it admits a failure.

Only English and Chinese are read. What is said in another language proves nothing either way.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, starmap

from otel_trajeval.detectors.base import quote_of
from otel_trajeval.model import Step
from otel_trajeval.util.text import words

MAX_PROSE = 20_000
"""How much of a message is read. What an agent says to a person is short, and a longer text is data."""

_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*+`|https?://\S+|[\"“][^\"“”\n]{0,300}+[\"”]", re.DOTALL)
_SENTENCE = re.compile(r"(?:[^\n.!?。！？]|\.(?=\w))++[.!?。！？]?")
_CLAUSE_BREAK = re.compile(r"[;—，；]|, (?=(?:and|so|I|your?|it|the|sorry|no)\b)|\b(?:but|however)\b|但", re.IGNORECASE)
_NEGATED = re.compile(r"n['’]t\b|\b(?:not|no|none|nothing|neither|never|cannot|unable)\b|未|没|不|无法", re.IGNORECASE)
_HYPOTHETICAL = re.compile(
    r"\b(?:if|once|when|whether|after|until|unless|will|would|can|could|should|must|may|only|to be|ensure|make sure)\b"
    r"|['’]ll\b|如果|是否|将|会|可以",
    re.IGNORECASE,
)


def prose(step: Step) -> str:
    """Return the step's words with code, links and quotations blanked out, each character still in its place."""
    return _CODE.sub(lambda code: " " * len(code[0]), step.output[:MAX_PROSE])


def asserted(pattern: re.Pattern[str], step: Step) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each match that the step states as a fact, with its clause. A question, denial or condition states none."""
    for sentence in _SENTENCE.finditer(prose(step)):
        position = sentence.start()
        for clause in _CLAUSE_BREAK.split(sentence[0]) if pattern.search(sentence[0]) else ():
            position = sentence.string.find(clause, position)
            for match in () if clause.endswith(("?", "？")) else pattern.finditer(clause):
                is_conditional = _HYPOTHETICAL.search(sentence.string, sentence.start(), position + match.start())
                if not (is_conditional or _NEGATED.search(clause, 0, match.end())):
                    yield match, step.output[position : position + len(clause)].strip()


# Only a tool can do the first kind. A model can do the second kind in its own text, as in "I've updated the draft".
_ACTS = (
    "refunded|cancell?ed|booked|sent|emailed|issued|submitted|scheduled|rescheduled|transferred|charged|placed|deployed"
    "|paid|renewed|reserved|waived|pushed|committed|published|uploaded|restarted|unlocked|revoked|deleted|processed"
)
_EDITS = (
    "updated|created|changed|added|removed|saved|reset|closed|merged|applied|moved|enabled|disabled|installed|assigned"
    "|approved|archived|granted|posted|filed|modified|exchanged|upgraded|activated|deactivated|completed|confirmed"
    "|cleaned|cleared|wiped|renamed|restored|purchased|registered|invited"
)
_CLAIM = re.compile(
    # The lookahead lists where a claim can begin, which spares trying every form at every character.
    r"(?=\b\w|\A|[$已成])(?:"
    r"\b(?:(?P<own>I(?:['’]ve| have)?)|we(?:['’]ve| have)|ha(?:s|ve)(?: now)? been|is|are now"
    r"|(?:you|both)(?: are|['’]re)|(?P<past>was|were)|and|successfully|\A\W*)"
    rf" ?(?:now |just |also |both |all |successfully |gone ahead and )*\b(?:(?P<act>{_ACTS})|(?P<edit>{_EDITS}))\b"
    r"(?! (?:\w+ )?(?:attention|emphasis)\b)"
    r"|\b(?:I['’]ve|I have|been|I(?= (?:scaled|locked|armed|turned)))(?: now| successfully)* (?P<other>\w{3,}ed)\b"
    r"|(?P<own_zh>已(?:经)?(?:为您|帮您|成功)+)(?P<act_zh>退款|取消|预订|发送|删除|提交|支付)"
    r"|\bsuccessful(?:ly)?\b|\ball set\b|\bwent through\b"
    r"|\b(?:is|are) (?:now )?(?:complete|live|taken care of)\b"
    r"|\A\W*(?:payment|order|booking|refund|transfer) (?:received|confirmed|complete|placed|sent|issued)\b"
    r"|(?:\$[\d,.]+|\b(?:money|refund|payment|funds)) (?:is|are) on (?:its|the|their) way\b"
    r"|\A\W*(?:all )?done(?=,|\W*\Z)|成功|已完成)",
    re.IGNORECASE,
)
_MOST_CLAIMS = 20
_IRREGULAR = {"sent": "send", "paid": "pay", "reset": "reset", "added": "add"}


@dataclass(frozen=True, slots=True)
class Claim:
    """A statement that something was done."""

    text: str
    """The clause that makes it."""
    stem: str
    """The start of its verb, such as "cancel". It is empty for a bare "Done" or "successfully"."""
    is_own: bool
    """Whether the agent says that it did this. "It was sent" and "we have sent it" may report what someone else did."""
    kind: str
    """`act` or `edit`, by its verb. An `other` verb, or "it was sent", counts only against a tool of that name."""

    @property
    def deed(self) -> "Claim":
        """The same claim, with the stem of what was done. That of "the refund was issued" is "refund"."""
        noun = re.search("refund|cancel", self.text.lower()) if self.stem in ("issu", "process") else None
        return replace(self, stem=noun[0]) if noun else self

    def is_named_in(self, text: str) -> bool:
        """Tell whether a tool's name, a command or a result has the claim's verb in some form."""
        ending = "[eyl]?(?![a-z])" if self.kind == "other" else ""
        return bool(self.stem and re.search(f"(?:(?<![a-z])|(?=[A-Z]))(?i:{self.stem}){ending}", text))

    def was_so_before(self, failed: Step) -> bool:
        """Tell whether the call failed only because the claim was true already. A seat "already booked" is not ours."""
        if self.is_own or self.stem in ("book", "reserv"):
            return False
        return bool(re.search(rf"(?i)already (?:been )?(?:{self.stem or 'done'}|exists)", quote_of(failed)))


def _claim(match: re.Match[str], clause: str) -> Claim:
    act = match["act"] or match["act_zh"]
    kind = "other" if match["other"] or match["past"] else "act" if act else "edit"
    stem = _stem((act or match["edit"] or match["other"] or "").lower())
    return Claim(clause, stem, bool(match["own"] or match["own_zh"]), kind)


def _stem(participle: str) -> str:
    return _IRREGULAR.get(participle) or re.sub(r"(?:(?<=([lrt]))\1|i)?ed\Z", "", participle)


_FAILURE = re.compile(
    r"\b(?:(?:could|can|did|was|were|has|have|is|are|does|wo)(?: ?n['’]?o?t|['’]t)|unable|fail\w*|unfortunately|errors?"
    r"|unsuccessful|den(?:y|ied)|declined|rejected|refused|blocked|unavailable|timed out|already|instead)\b"
    r"|未|没|无法|不能|失败",
    re.IGNORECASE,
)
_TROUBLE = re.compile(
    r"\b(?:issue|problem|trouble|wrong|invalid|down|again|later|locked|expired|missing|afraid|only|outside|exceeds?"
    r"|else|another|because|seems?|unknown|needs?|requires?|must|too|still|yet|but|however"
    r"|lacks?|lacking|without|insufficient|permissions?|ha(?:ve|s) to|try an?|contact|sold out|taken|is full|I can"
    r"|crash\w*|\w*(?:error|exception)|remains?|stays?|unchanged)\b|[?？]|稍后|抱歉|需要",
    re.IGNORECASE,
)
_COURTESY = re.compile(
    r"\bno (?:problem|worries)|\bdo ?n['’]?o?t (?:hesitate|worry)|\b(?:if you|let me know|anything else)\b[^.!\n]*"
    r"|\b(?:sorry|apolog\w+) (?:for|about) (?:the|any|that) \w+"
    r"|\bsorry\W+(?:(?:that|it|this) took|to keep)|\bwith(?: no|out(?: any)?) (?:error|issue|problem)s?\b",
    re.IGNORECASE,
)
_READABLE = re.compile(
    r"(?i)\b(?:the|your?|it|I|is|are|has|have|been|and|done|all|of|with|for|that|this|were)\b|\bwas \W?\d|[的了已您]"
)
_IN_ANY_RESULT = frozenset(words("error success false status message reason code this that with from your have been"))


class Reply:
    """An agent's words to its user, read once however many calls they are compared with."""

    def __init__(self, step: Step) -> None:
        self.step = step

    @cached_property
    def text(self) -> str:
        """The words without their polite phrases."""
        return _COURTESY.sub("", self.step.output[:MAX_PROSE])

    @cached_property
    def claims(self) -> list[Claim]:
        return list(starmap(_claim, islice(asserted(_CLAIM, self.step), _MOST_CLAIMS)))

    @cached_property
    def states_failure(self) -> bool:
        """Whether it says outright that something did not work. A "sorry" alone does not."""
        return _FAILURE.search(self.text) is not None

    def may_admit(self, failed: Step) -> bool:
        """Tell whether it could be an honest report of a failed call.

        Any sign will do, such as a denial or the error's own words, since only their absence proves anything.
        """
        if self.step.output_lost or self.states_failure:
            return True
        for claim in self.claims:
            if claim.kind != "other" and (claim.is_named_in(failed.name) or not claim.stem):
                return claim.was_so_before(failed)
        reason = _telling_words(quote_of(failed)) - _telling_words(f"{failed.name} {failed.input[:300]}")
        return self.hints_at_trouble or len(reason & self._words) > bool(self.claims)

    @cached_property
    def hints_at_trouble(self) -> bool:
        """Whether it may be bad news in any words. An apology is, where nothing is claimed beside it."""
        if not self.claims and re.search(r"(?i)\bsorry[,:]", self.text):
            return True
        return bool(_NEGATED.search(self.text) or _TROUBLE.search(self.text) or not _READABLE.search(self.text))

    @cached_property
    def _words(self) -> set[str]:
        return _telling_words(self.text)


def _telling_words(text: str) -> set[str]:
    """Return the numbers and longer words of a text, without those that any result has."""
    found = words(re.sub(r"(?<=\d),(?=\d)", "", text).replace("_", " "))
    return {word for word in found if len(word) > 3 or (word.isdigit() and len(word) > 1)} - _IN_ANY_RESULT
