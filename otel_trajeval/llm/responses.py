"""What a server's answer means: its errors, whatever status they come with, and its token counts."""

import re
from collections.abc import Iterable
from typing import Any

from otel_trajeval.judge import NOT_BILLED, Bill, JudgeError, Prompt
from otel_trajeval.llm.endpoint import JudgeEndpoint
from otel_trajeval.util.http import retry_after_seconds
from otel_trajeval.util.json import dumps, parse_or_none
from otel_trajeval.util.text import one_line

_MAX_TOKENS = 10**9
_MAX_ERROR_CHARACTERS = 800
"""How much of an error is searched for its cause. After that, some servers echo the request."""

# The status alone does not tell these apart: each comes as a 400 from some provider.
_OUT_OF_CREDIT = re.compile(
    r"insufficient.(quota|credit|balance|funds)|credit balance|(out of|no|more) credits|current quota"
    r"|billing.(hard|details|account|limit|not|is)"
    r"|\b(spend(ing)?|credit|budget|cost|usage|key|monthly).(limit|cap)"
    r"|budget.(\w+ ){0,2}(exceeded|exhausted)|exceeded.(\w+ ){0,2}budget",
    re.I,
)
_KEY = r"((api|subscription|access).?key|(access|auth\w*|bearer).token|credentials?)"
_BAD_KEY = re.compile(
    rf"{_KEY}[^.,]{{0,40}}(not valid|invalid|incorrect|expired|revoked|disabled|not found|missing)"
    rf"|(valid|incorrect|expired|revoked|missing|wrong|bad)\W(\w+\W){{0,2}}{_KEY}"
    r"|security token|authentication.(error|fail)|unauthenticated",
    re.I,
)
_FILTERED = re.compile(
    r"content.?filter|(content|usage|safety).(management.)?(polic|system|filter|setting)|ResponsibleAIPolicy"
    r"|(was|been) flagged|moderation|(prohibited|inappropriate|unsafe|sensitive).content"
    r"|content exists risk|blocked[^.]{0,30}safety",
    re.I,
)
_TOO_LONG = re.compile(r"context.(length|window|size)|(prompt|input) (is )?too long|input token count.*exceeds", re.I)
_BAD_SCHEMA = re.compile(r"output_config\.format|schema is too complex", re.I)
_STATUSES = {
    "invalid_request_error": 400,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "resource_exhausted": 429,
    "api_error": 500,
    "server_error": 500,
    "overloaded_error": 529,
}
"""The status that goes with each type of error, for those that come without one."""

_PUBLIC = re.compile(r"host|accept.*|connection|content-.*|user-agent|x-stainless-.*|(anthropic|api)-version")
_SHORTEST_SECRET = 6

# A word, four characters of a script that has no spaces, or three digits. Tokenizers rarely join two such pieces, so
# their number is a floor on the tokens.
_PIECE = re.compile(r"[\u3040-\u9fff]{1,4}|[^\s\x00-@\[-`{-\x7f\u3040-\u9fff]{1,20}|[0-9]{1,3}")
_CONTEXT_SIZES = (2048, 4096, 8192, 16_384, 32_768)


class SchemaNotEnforced(JudgeError):
    """The provider gave up on making the model's reply fit the schema. The same request may well succeed."""

    def __init__(self, bill: Bill | None) -> None:
        super().__init__("invalid_reply", "the model stopped with schema_enforcement_failed", bill=bill)


class ServerFault(JudgeError):
    """An HTTP 5xx. It may come from a gateway, so what the request was to create may exist."""


def unexpected_response() -> JudgeError:
    problem = "the server's response is not that of this API. Check judge_url"
    return JudgeError("api_error", problem, bill=None, outage=True)


def refused(response: Any, endpoint: JudgeEndpoint) -> JudgeError:
    """Turn an HTTP error into a `JudgeError` that says whether to retry, and whether it may have been billed."""
    code = response.status_code
    if 300 <= code < 400:
        problem = f"HTTP {code}: a redirect to another server is not followed. Set judge_url to the final address"
        return JudgeError("api_error", problem, outage=True)
    sent = [value for name, value in response.request.headers.items() if not _PUBLIC.fullmatch(name)]
    body = parse_or_none(response.text) or response.text
    error = server_error(code, body, endpoint, secrets=sent)
    if error.retry_after is not None:
        error.retry_after = retry_after_seconds(response.headers.get("retry-after", "")) or 0.0
    return error


def embedded_error(body: Any, endpoint: JudgeEndpoint, bill: Bill | None = NOT_BILLED) -> JudgeError:
    """Read an error that came inside an HTTP 200. Give `bill` if the model had begun, and it is then not retried."""
    details = body.get("error")
    details = details if isinstance(details, dict) else {}
    labels = [str(details.get(key)).lower() for key in ("code", "status", "type")]
    named = (int(label) if re.fullmatch("[45][0-9][0-9]", label) else _STATUSES.get(label) for label in labels)
    status = next(filter(None, named), 200)
    error = server_error(status, body, endpoint)
    if bill is not NOT_BILLED:
        error.bill, error.retry_after = bill, None
    return error


def server_error(code: int, body: Any, endpoint: JudgeEndpoint, secrets: Iterable[str] = ()) -> JudgeError:
    """Classify an error by its status and its words. The message holds none of the request's credentials."""
    words = (body if isinstance(body, str) else dumps(body))[:_MAX_ERROR_CHARACTERS]
    message = one_line(f"HTTP {code}: {_without_secrets(_message(body), endpoint, secrets)}", 300)

    def advised(advice: str) -> str:
        return f"{message.rstrip('. ')}. {advice}"

    if code < 500:
        if _is_out_of_credit(code, words):
            return JudgeError("api_error", advised("Raise the account's limit with the provider"), outage=True)
        if code == 401 or (code != 429 and _BAD_KEY.search(words)):
            return JudgeError("api_error", advised(endpoint.key_advice), outage=True)
        if _FILTERED.search(words):
            return JudgeError("refusal", advised("The provider's content filter stopped this run"))
        if code == 403 and not (endpoint.key or endpoint.is_providers):
            return JudgeError("api_error", advised(endpoint.key_advice), outage=True)
        if _BAD_SCHEMA.search(words):
            return JudgeError("api_error", advised("Check the model, and the rubric's reply fields"), outage=True)
    if code != 429 and _TOO_LONG.search(words):
        return JudgeError("cut_off", advised("Lower budget or judge_max_tokens"))
    passing = code in (408, 409, 429) or code >= 500
    # A gateway that gave up waiting says nothing of whether the model behind it went on.
    maybe_billed = code in (200, 504, 524)
    return (ServerFault if code >= 500 else JudgeError)(
        "rate_limited" if code == 429 else "api_error",
        message,
        bill=None if maybe_billed else NOT_BILLED,
        outage=passing or code in (200, 403, 404),
        retry_after=0 if passing and not maybe_billed else None,
    )


def _is_out_of_credit(code: int, words: str) -> bool:
    if code == 429:
        # A rate limit may mention quotas and billing too, and passes.
        return bool(re.search(r"(?i)insufficient.(quota|credit|balance)|spend(ing)?.(limit|cap)", words))
    return code == 402 or bool(_OUT_OF_CREDIT.search(words))


def _message(body: Any) -> str:
    """Find the sentence in an error. Gemini wraps it in a list, Bedrock has no `error`, and Ollama no `message`."""
    if isinstance(body, list) and body:
        return _message(body[0])
    if isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("Message")):
        return _message(inner)
    return body if isinstance(body, str) else dumps(body)


def _without_secrets(message: str, endpoint: JudgeEndpoint, sent: Iterable[str]) -> str:
    query = [value for name, value in endpoint.query.items() if not _PUBLIC.fullmatch(name)]
    values = [*sent, *endpoint.headers.values(), *endpoint.given_headers.values(), *query]
    # A server may echo a value without its scheme, such as `Bearer`.
    secrets = {part for value in values for part in (value.partition(" ")[2], value) if len(part) >= _SHORTEST_SECRET}
    for secret in sorted(secrets | ({endpoint.key} if endpoint.key else set()), key=len, reverse=True):
        message = message.replace(secret, "[key]")
    return message


def token_count(usage: Any, key: str) -> int:
    """Read one count from a response's `usage`. Anything but a positive integer counts as zero."""
    value = usage.get(key) if isinstance(usage, dict) else None
    return min(value, _MAX_TOKENS) if isinstance(value, int) and value > 0 else 0


def check_prompt_was_read(prompt: Prompt, bill: Bill | None, *, is_hosted: bool) -> None:
    """Raise JudgeError if the server's count of tokens shows that it dropped a part of the prompt.

    Ollama does that, with no other sign, to a prompt that is longer than its context. The count is then too low for the
    text, or is exactly the size of a context. A prompt that fits the smallest context cannot have been cut.
    """
    if bill is None:
        return
    text, count = prompt.system + prompt.user, bill.usage.input_tokens
    floor, size_in_bytes = len(_PIECE.findall(text)), len(text.encode(errors="replace"))
    is_too_low = floor > _CONTEXT_SIZES[0] and count < 0.8 * floor
    fills_a_context = any(size - 1 <= count <= size for size in _CONTEXT_SIZES) and size_in_bytes > 3 * count
    if is_too_low or (fills_a_context and not is_hosted):
        raise JudgeError(
            "cut_off",
            f"the server read only {count:,} tokens of a prompt of {len(text):,} characters. "
            "Give it a longer context, or lower budget. For Ollama, use ollama:MODEL",
        )
