"""The `trace_url` setting: which addresses can link to a trace, and the link itself."""

import re
from urllib.parse import quote, urlsplit

_PLACE = "{trace_id}"
_EXAMPLES = (
    "Open a trace in your backend, copy the address and write {trace_id} for the id, as in "
    "http://localhost:6006/redirects/traces/{trace_id} for Phoenix"
)


def checked_trace_url(url: str) -> str:
    """Return the address, with an escaped placeholder put right. Raises ValueError if no link can work."""
    url = re.sub("%7Btrace_id%7D", _PLACE, url.strip(), flags=re.IGNORECASE)
    if not url.startswith(("http://", "https://")):
        raise ValueError("it must start with http:// or https://, as in http://localhost:16686")
    parts = urlsplit(url)
    if not parts.hostname or re.search(r"[\s{}]", parts.netloc):
        raise ValueError("it names no host. Write it as in http://localhost:16686")
    if parts.username is not None:
        raise ValueError("it holds a user name or a password, which everyone who reads the page would see. Remove it")
    if parts.port in (4317, 4318) or re.search(r"/v1/traces(/|$)", parts.path):
        raise ValueError(f"that address takes spans, and shows none. {_EXAMPLES}")
    if misspelt := re.search(r"\$?\{+[\w.-]*\}+|<\w+>|%s\b", re.sub(r"(?<![${])\{trace_id\}", "", url)):
        raise ValueError(f"{misspelt[0]} would stay in every link. The only placeholder is {_PLACE}")
    if _PLACE not in url and (
        parts.query or parts.fragment or re.search(r"/(search|traces?|projects?)(/|$)", parts.path)
    ):
        raise ValueError(f"it has no {_PLACE}, and it is a page of the backend, not Jaeger's address. {_EXAMPLES}")
    return url


def doubt_about(url: str | None) -> str | None:
    """Return a warning if the address is allowed, and yet its links are likely to be dead."""
    if url and _PLACE not in url and urlsplit(url).port != 16686 and "jaeger" not in url.lower():
        return f"trace_url has no {_PLACE}, so links go to {_template(url)}, as Jaeger needs. {_EXAMPLES}."
    if url and f"selectedEvaluationId={_PLACE}" in url:
        return f"trace_url: MLflow puts tr- before a trace's id. Write selectedEvaluationId=tr-{_PLACE}."
    return None


def trace_link(url: str | None, trace_id: str | None) -> str | None:
    """Return the link to a trace, or None if there is no backend or no trace."""
    return _template(url).replace(_PLACE, quote(trace_id, safe="", errors="replace")) if url and trace_id else None


def _template(url: str) -> str:
    return url if _PLACE in url else f"{url.rstrip('/')}/trace/{_PLACE}"
