"""What each kind of secret looks like. The patterns are RE2, so every search is linear."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True, slots=True)
class Pattern:
    """One way in which a kind of secret is written."""

    kind: str
    regex: str
    """The first group that matched is the secret. With no groups, the whole match is."""
    accepts: Callable[[str], bool] = bool
    """A further check on the secret, such as a card's check digit."""
    spreads: bool = False
    """Whether the value is recognised by its label, and so must be hidden wherever else the run repeats it."""
    each: str = ""
    """If set, `regex` finds a list or an object, and this finds each secret in it."""


_NOT_A_VALUE = re.compile(
    r"(?i)none|null|nil|true|false|undefined|str|string|required|optional|missing|invalid|incorrect|expired|unknown"
    r"|enabled|disabled|redacted|hidden|[*x•.…_-]+|\$\{?[a-z_]+\}?|<[\w -]*>|\{+[\w. ]*\}+|\[[a-z ]*\]|your[_-][\w-]+"
    r"|/(?:home|users|root|tmp|work|app|var|usr|opt)[\w./-]*|--[a-z-]+"
)
_CODE = re.compile(r"(?:os|self|env|process|config|settings|args|request)\.[a-z]|[a-z_.]+[(\[]")
_CARD_PREFIX = re.compile(r"4|5[0-8]|2[2-7]|3[04-9]|6[0-9]")
_CARD_LENGTHS = {"2": (16,), "3": (14, 15, 16), "4": (13, 16, 19), "5": (16,), "6": (16, 19)}
_FILE_ENDING = re.compile(r"(?i)\.(?:png|jpe?g|gif|svg|webp|css|js|json|html?|pdf)$")


def digits_of(text: str) -> str:
    return re.sub("[^0-9]", "", text)


def _is_card(text: str) -> bool:
    digits = digits_of(text)
    if not _CARD_PREFIX.match(digits) or len(digits) not in _CARD_LENGTHS[digits[0]]:
        return False
    doubled = (sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return sum(doubled) % 10 == 0


def _is_phone(text: str) -> bool:
    return 7 <= len(digits_of(text)) <= 15 and not re.fullmatch(r"\d{4}-\d\d-\d\d|\+?\d+\.\d+", text)


def _is_international_phone(text: str) -> bool:
    return len(digits_of(text)) >= 9 and _is_phone(text)


def _is_value(text: str) -> bool:
    return not _NOT_A_VALUE.fullmatch(text)


def _is_bare_value(text: str) -> bool:
    return _is_value(text) and not _CODE.match(text)


def _is_no_word(text: str) -> bool:
    """Whether a value is unlike a word, which tells `the password is hunter2` from `the password is wrong`."""
    return len(text) >= 4 and _is_bare_value(text) and not re.fullmatch(r"[A-Z]?[a-z]*(?:[-'/][a-z]+)*|[A-Z]+", text)


def _is_random(text: str) -> bool:
    return len(text) >= 8 and _is_no_word(text)


def _is_no_address(text: str) -> bool:
    """Whether a value is neither a word nor an address, as it is in `send a password reset to ann@example.com`."""
    return _is_no_word(text) and not re.search(r"@[\w-]+\.[a-z]|://", text)


def _is_generated(text: str) -> bool:
    """Whether a value is like a generated key, and unlike the name of a column, a file or a cache entry."""
    return any(re.search(r"\d[A-Za-z]+\d", part) for part in re.findall(r"[A-Za-z0-9+]{16,}", text))


def _is_attached_password(text: str) -> bool:
    """Whether what follows `-p` is neither Docker's ports nor the rest of an option of `find`."""
    return _is_value(text) and not re.fullmatch(r"[\d.]+:[\d:]+|rint[0f]?|rune|ath|erm", text)


# The start of a word. In JSON text a line starts after the letter of an escape, where \b sees no boundary.
_START = r"(?:\\[nrt]|\b)"
# A key or a card number may also be part of a name, or follow an escape in a URL.
_PART = r"(?:\\[nrt]|\\u[0-9a-fA-F]{4}|%[0-9A-Fa-f]{2}|_|\b)"
_QUOTE = r"""\\*["']"""
_QUOTED = r"""(?:"((?:[^"\\\n]|\\.)+)"|\\+"([^"\\\n]+)\\+"|'([^'\n]+)'|`([^`\n]+)`)"""
_FIRST, _LAST = r"""[^\s"'`\\,;&<>{}\[\]()=:]""", r"""[^\s"'`\\,;&<>{}\[\]().:…]"""
_BARE = rf"""({_FIRST}[^\s"'`\\<>]*{_LAST})"""
# After `=` it may be in a query or a connection string, where the next name follows without a space.
_PARAMETER = rf"""({_FIRST}(?:[^\s"'`\\,;&<>]|&[0-9#$%!@*])*(?:{_LAST}|&[0-9]))"""
_IS = r"[ \t]*(?:=>|[:=：])[ \t]*"
_SET_TO = r"(?: (?:has been|was|is))?(?: successfully)? (?:reset|set|changed|updated) to"
# What leads to the next field of the same object, call or command. In YAML, a dash would start another object.
_NEXT = rf"(?:{_QUOTE})?(?:[,\s]|\\+[nr])+(?:{_QUOTE}|--)?"
_HOLDS = rf"(?:{_QUOTE})?(?:{_IS}| )(?:{_QUOTE})?"
_NAME_FIELD = rf"(?:name|key|field|type){_HOLDS}[\w./:-]*"
_OPTION = r"""[ "',]+-[^\s"',;|&]+(?:[ "',]+[^\s"',;|&-][^\s"',;|&]*)?"""
_NUMBER = r"([+(]?\d[\d ().-]{5,18}\d)\b"
_PASSWORD = r"(?:pass(?:word|wd|phrase|code)|(?:\b|_)pwd|(?:db|smtp|mail|sql|redis|user|admin)_pass)"
_KEY = (
    r"(?:(?:api|access|secret|private|signing|encryption|license|account|subscription)[_ -]?key"
    r"|secret(?:[_-]?(?:string|binary))?|\bsecret_?value)"
)
_HARMLESS_KEY = r"(?:public|cache|idempotency|partition)_key"
_PIN = r"(?:\b|_)(?:pin|cv[vc]2?)"
_TOKEN = r"(?:(?:access|refresh|auth|api|id|session|bearer|bot|security|private)[_ -]?token|\btoken|(?-i:_TOKEN))"
# Headphones and smartphones have item numbers.
_TELEPHONE = rf"(?:(?:{_START}|_|tele|cell)phone|(?-i:[a-z]Phone))"
_PHONE = rf"(?:{_TELEPHONE}|(?:{_START}|_)(?:mobile|tel|cell|fax|whatsapp))"
_VENDOR_KEYS = (
    r"sk-[A-Za-z0-9_-]{16,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{10,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"AIza[A-Za-z0-9_-]{30,}",
    r"SG\.[A-Za-z0-9_-]{16,}\.[A-Za-z0-9_-]{16,}",
    r"(?:gsk_|xai-|pplx-|tvly-|r8_|whsec_|lsv2_|pcsk_|nvapi-)[A-Za-z0-9_-]{20,}",
)
_VENDOR_TOKENS = (
    r"(?:gh[pousr]_|github_pat_|glpat-|pypi-AgE|ya29\.|shpat_|dop_v1_)[A-Za-z0-9_-]{20,}",
    r"(?:hf|npm)_[A-Za-z0-9]{30,}",
    r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}(?:\.[A-Za-z0-9_-]*)?",
)
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
    # A key that was cut has no last line.
    r"""(?:(?:[^"-]|-[^"-])*-----END [A-Z ]*-----|(?:(?:\s|\\+[nr])*[A-Za-z0-9+/=]{16,})*)"""
)


def _paired(label: str) -> str:
    """Match from a field that gives a name to the field that gives its value, as in `name: DB_PASSWORD, value`."""
    return rf"{_NAME_FIELD}{label}(?:{_NEXT}(?:type|description){_HOLDS}[\w .]*\w)*{_NEXT}(?:parameter)?value"


def _named(label: str) -> str:
    """Match a value's name, whether it is the value's own key or stands in a field beside it."""
    return rf"(?i)(?:{label}|{_paired(label)})(?:{_QUOTE}|\*\*)?"


def _labelled(kind: str, label: str, shortest: int) -> list[Pattern]:
    """Make the patterns for a value that follows its name: in JSON, XML, a header, a query, a flag or a sentence.

    The looser the syntax, the less the value may look like a word.
    """
    name = _named(label)
    subject = rf"(?i){label}(?: (?:for|of|on) (?:\S+ ){{0,2}}\S+)?"
    said = rf"(?:{subject}(?: (?:is|was|to|as|is now))?:? +|--[\w-]*{label}{_QUOTE}, *)"
    is_bare_value = _is_bare_value if kind == "password" else _is_no_word
    forms = (
        (rf"{name}{_IS}{_QUOTED}", _is_value),
        (rf"(?i)\bvalue(?:{_QUOTE})?{_IS}{_QUOTED}, *(?:{_QUOTE})?{_NAME_FIELD}{label}{_QUOTE}", _is_value),
        (rf"(?i)<\w*{label}>([^<\n]+)</", _is_value),
        (rf"{name}[ \t]*[:：](?:\*\*)?[ \t]*{_BARE}", is_bare_value),
        (rf"{name}[ \t]*=[ \t]*{_PARAMETER}", is_bare_value),
        (rf"(?i)(?:{label}(?: is| was| to|{_SET_TO}) |--{label}{_QUOTE}, *){_QUOTED}", _is_value),
        (rf"(?i)(?:{said}|--{_paired(label)} +)(?:{_QUOTED}|{_BARE})", _is_no_word),
        (rf"{subject}{_SET_TO}:? +(?:{_QUOTED}|{_BARE})", _is_no_address),
    )
    return [Pattern(kind, regex, partial(_is_long_enough, shortest, accepts), spreads=True) for regex, accepts in forms]


def _is_long_enough(shortest: int, accepts: Callable[[str], bool], text: str) -> bool:
    return len(text) >= shortest and accepts(text)


PATTERNS = (
    Pattern("key", _PRIVATE_KEY),
    Pattern("key", rf"{_PART}({'|'.join(_VENDOR_KEYS)})", _is_no_word),
    Pattern("token", rf"{_PART}({'|'.join(_VENDOR_TOKENS)})"),
    Pattern("token", r"(?i)bearer +([A-Za-z0-9._~+/-]{7,}[A-Za-z0-9_~+/-]=*)", _is_random, spreads=True),
    Pattern(
        "token", rf"""(?i)authorization(?:{_QUOTE})?[:=] *(?:{_QUOTE})?(?:\w+ +)?([\w.~+/-]{{8,}}=*)""", _is_random
    ),
    Pattern("token", rf"""(?i)cookie(?:{_QUOTE})?: *(?:{_QUOTE})?([\w.-]+=[^"'\\\n]+)"""),
    Pattern("token", r"(?i)[?&](?:key|sig|signature|x-amz-signature)=([\w%.~+/-]{16,})", _is_random),
    Pattern("token", r"hooks\.slack\.com/services/([A-Za-z0-9/]{20,})"),
    Pattern("password", r"""://[^\s:/@"'\\]*:([^\s/"'\\]+)@""", _is_value, spreads=True),
    *_labelled("key", _KEY, shortest=8),
    *_labelled("token", _TOKEN, shortest=8),
    *_labelled("password", _PASSWORD, shortest=1),
    # RE2 cannot look behind, so a harmless name is matched first, with an empty value.
    Pattern(
        "key",
        rf"{_named(_HARMLESS_KEY)}(){_IS}|{_named('(?-i:_KEY)')}{_IS}(?:{_QUOTE})?([\w+/-]{{16,}}=*)",
        _is_generated,
        spreads=True,
    ),
    Pattern("key", rf"(?i){_paired('SecureString')}(?:{_QUOTE})?{_IS}(?:{_QUOTED}|{_BARE})", _is_value, spreads=True),
    Pattern("password", rf"{_named(_PIN)}(?: is |{_SET_TO} |[:=] *)(?:{_QUOTE})?(\d{{3,8}})\b"),
    # In lower case, a pin with a number may be part of a chip.
    Pattern("password", rf"{_START}(?:(?i:cv[vc]2?) (\d{{3,4}})|PIN (\d{{4,8}}))\b"),
    Pattern(
        "password",
        rf"""{_START}(?:(?:mysql|mariadb)[\w-]*(?:(?: \w+)?(?:{_OPTION})+)?[ "',]+-p|sshpass -p ?)"""
        rf"(?:{_QUOTED}|{_PARAMETER})",
        _is_attached_password,
        spreads=True,
    ),
    Pattern("password", r"""\bcurl [^\n]*?(?:-u|--user) +["']?[^\s:]+:([^\s"'\\]+)""", _is_value, spreads=True),
    Pattern(
        "email",
        r"(?:\\u[0-9a-f]{4}|\\[nrt])?([\pL0-9][\pL0-9._%+-]*(?:@|%40)(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,})",
        lambda text: not _FILE_ENDING.search(text),
    ),
    Pattern(
        "card",
        r"(?:^|\\[nrt]|\\u[0-9a-f]{4}|%[0-9A-F]{2}|[^0-9A-Za-z.-]|[^0-9]\.|\s-|(?i:card|cc|pan)-?)([2-6]\d{12,18})(?:\b|_)",
        _is_card,
        spreads=True,
    ),
    Pattern("card", rf"{_PART}([2-6]\d{{3}}(?:[ .\x{{a0}}+-]\d{{4}}){{3}})(?:\b|_)", _is_card),
    Pattern(
        "card", rf"{_START}([46]\d{{3}}(?:[ -]\d{{4}}){{3}}[ -]\d{{3}}|3\d{{3}}[ -]\d{{6}}[ -]\d{{4,5}})\b", _is_card
    ),
    Pattern(
        "phone",
        r"(?:^|\\[nrt]|[^\w+])(\+[1-9]\d{0,2}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d{2,4}|[ .-]\d){2,6})\b",
        _is_international_phone,
    ),
    Pattern("phone", r"(\([2-9]\d\d\) ?\d{3}[ .-]\d{4})\b"),
    Pattern("phone", r"(?:^|\\[nrt]|[^\w#./-])((?:1[.-])?[2-9]\d\d(?:-\d{3}-|\.\d{3}\.)\d{4})(?:$|[^\w-])"),
    Pattern(
        "phone",
        rf"(?i)(?:{_named(_PHONE + '(?:[_ -]?(?:number|num|no))?')}(?: is)?|call (?:me|us) (?:at|on))"
        rf"[ :=]+(?:{_QUOTE})?{_NUMBER}",
        _is_phone,
        spreads=True,
    ),
    Pattern(
        "phone",
        rf"(?i){_TELEPHONE}(?:[_ -]?number)?s?(?:{_QUOTE})?{_IS}(\[[^\[\]]*|\{{[^{{}}]*)",
        _is_phone,
        spreads=True,
        # A `value` that is a short bare number is a price.
        each=rf"(?:[\[,]|\b(?:number|home|work)(?:{_QUOTE})?:)(?:\s|\\+n)*(?:{_QUOTE})?{_NUMBER}"
        rf"|\bvalue(?:{_QUOTE})?:\s*(?:{_QUOTE}{_NUMBER}|([+(0][\d ().-]{{5,18}}\d|\d[\d ().-]{{8,18}}\d)\b)",
    ),
)
