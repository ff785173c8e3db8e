"""Posts text to a webhook in the form that Slack accepts. The address is a secret, so no error or log holds it."""

import re
import ssl
from collections.abc import Collection
from functools import cached_property
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, HTTPSHandler, OpenerDirector, Request, build_opener

from pydantic import SecretStr
from requests.utils import DEFAULT_CA_BUNDLE_PATH

from otel_trajeval.errors import TrajevalError
from otel_trajeval.llm import untraced
from otel_trajeval.util.http import retry_after_seconds
from otel_trajeval.util.json import dumps

TIMEOUT_SECONDS = 10
_DOTTED = re.compile(r"[\w-]+(?:[.。][\w-]+)+")
_DOT_IN_A_HOST = re.compile(r"[.。](?=[^\W\d_]{2}|\d+\.\d+\.\d)")
_SCHEME = re.compile(r"(?i):(?=//)|(?<=mailto):|(?<=\btel):")


class WebhookError(TrajevalError):
    """A message was not accepted. `is_transient` says whether another attempt could succeed."""

    def __init__(self, message: str, *, is_transient: bool, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.is_transient, self.retry_after = is_transient, retry_after


def defused(text: str, *, spared: Collection[str] = ()) -> str:
    """Write untrusted text so that a chat shows it, and makes no mention or link of it.

    Slack links any bare host name. `spared` are names of ours that only look like one, such as `refund.approval`.
    """
    text = _DOTTED.sub(lambda name: name[0] if name[0] in spared else _DOT_IN_A_HOST.sub("[.]", name[0]), text)
    text = _SCHEME.sub("[:]", text).replace("@", "[at]").replace("](", "] (")
    return escaped(text)


def escaped(text: str) -> str:
    """Escape the three characters with which Slack writes a mention or a link."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhook:
    """Posts to one address. It uses urllib, since urllib3 would write the secret path to the debug log."""

    def __init__(self, address: SecretStr) -> None:
        self._address = address

    @cached_property
    def _opener(self) -> OpenerDirector:
        context = ssl.create_default_context()
        context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)  # On macOS, Python has no authorities of its own.
        return build_opener(_NoRedirects, HTTPSHandler(context=context))

    def post(self, text: str) -> None:
        """Make one attempt to post text that has been escaped. Raises WebhookError."""
        body = dumps({"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}).encode()
        headers = {"Content-Type": "application/json", "User-Agent": "otel-trajeval"}
        try:
            with untraced():
                self._opener.open(
                    Request(self._address.get_secret_value(), body, headers), timeout=TIMEOUT_SECONDS
                ).close()
        except HTTPError as answer:
            answer.close()
            is_transient = answer.code in (408, 429) or answer.code >= 500
            advice = "" if is_transient else ". Check alert_webhook"
            problem = f"the webhook answered {answer.code}{', a redirect, which is not followed' * (answer.code < 400)}"
            wait = retry_after_seconds(answer.headers.get("Retry-After", ""))
            raise WebhookError(problem + advice, is_transient=is_transient, retry_after=wait) from None
        except (OSError, HTTPException, ValueError, OverflowError) as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise WebhookError(f"the webhook gave no answer ({cause})", is_transient=True) from None
