"""Who may send: bearer tokens, TLS and client certificates."""

import hashlib
import hmac
import ssl
from collections.abc import Iterable
from pathlib import Path

from otel_trajeval.errors import ConfigError
from otel_trajeval.receiver.front.addresses import Address
from otel_trajeval.receiver.front.refusal import Refusal
from otel_trajeval.settings.receiver import ReceiverSettings
from otel_trajeval.traces.sender.destination import load_certificates

MAX_TOKEN_FILE_BYTES = 1 << 20


class Access:
    def __init__(self, settings: ReceiverSettings, addresses: Iterable[Address]) -> None:
        """Raises ConfigError."""
        tokens = [token.get_secret_value().strip() for token in settings.tokens]
        if not all(tokens):
            raise ConfigError("tokens: one of them is empty. Remove it.")
        tokens += _read_tokens(settings.token_file) if settings.token_file else ()
        self._digests = [_digest(token) for token in tokens]
        self.tls = _tls_context(settings)
        exposed = [address for address in addresses if not address.ip.is_loopback]
        if exposed and not (tokens or self.tls or settings.insecure):
            raise ConfigError(
                f"{exposed[0].flag} {exposed[0]}: anyone on the network could send traces and spend the judge's "
                "budget. Add --token-file, or --tls-cert and --tls-key, or accept that with --insecure."
            )

    def check(self, authorization: str) -> None:
        """Raises Refusal."""
        if not self._digests:
            return
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        if scheme.lower() != "bearer" or not any(hmac.compare_digest(given, known) for known in self._digests):
            raise Refusal("unauthenticated", "the token is missing or wrong. Send `Authorization: Bearer TOKEN`.")


def _digest(token: str) -> bytes:
    """Digests are compared, so that the time taken tells nothing of a token's length either."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _read_tokens(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TOKEN_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check --token-file.") from None
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    tokens = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if not tokens or len(content) > MAX_TOKEN_FILE_BYTES or not all(t.isascii() and t.isprintable() for t in tokens):
        raise ConfigError(f"{path}: not a list of tokens. Write one on each line, in printable ASCII.")
    return tokens


def _tls_context(settings: ReceiverSettings) -> ssl.SSLContext | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise ConfigError("TLS needs a certificate and its key. Give both --tls-cert and --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificates(context, settings.tls_client_ca, settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
    return context
