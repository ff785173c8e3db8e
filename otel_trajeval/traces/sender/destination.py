"""Where a signal goes and how: our settings first, then the OTEL_EXPORTER_OTLP_* variables."""

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from otel_trajeval.errors import ConfigError
from otel_trajeval.settings.export import ExportSettings
from otel_trajeval.traces.envelopes import TRACES, Signal

PREFIX = "OTEL_EXPORTER_OTLP_"
GRPC_PORT, HTTP_PORT = 4317, 4318
DEFAULT_TIMEOUT_SECONDS = 10.0
_PROTOCOLS = ("grpc", "http", "http/protobuf", "http/json")
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[0-9a-z_.-]+"), re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Destination:
    signal: Signal
    protocol: str
    host: str
    port: int
    path: str
    """With its query. Only HTTP has one."""
    secure: bool
    headers: Mapping[str, str] = field(repr=False)
    ca: Path | None
    cert: Path | None
    key: Path | None
    gzip: bool
    timeout: float
    """For one attempt, in seconds."""

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.address}{self.path}"

    def __str__(self) -> str:
        """For messages, and so without a query, which may hold a key."""
        return f"{self.address} (gRPC)" if self.protocol == "grpc" else self.url.partition("?")[0]


def variable(signal: Signal, name: str) -> str | None:
    """A standard variable, in the signal's own form or else the general one."""
    return _own_variable(signal, name) or os.environ.get(PREFIX + name, "").strip() or None


def destination_of(signal: Signal, url: str | None, settings: ExportSettings) -> Destination:
    """With no URL, the standard variables name the endpoint. Raises ConfigError."""
    text = url or variable(signal, "ENDPOINT")
    parts = _parse(text or "localhost")
    protocol = _protocol(signal, parts, settings, variable_first=url is None)
    ca = settings.export_ca or _path(variable(signal, "CERTIFICATE"))
    cert = settings.export_cert or _path(variable(signal, "CLIENT_CERTIFICATE"))
    key = settings.export_key or _path(variable(signal, "CLIENT_KEY"))
    wants_tls = bool(ca or cert) or parts.port == 443 or (variable(signal, "INSECURE") or "").lower() == "false"
    secure = parts.scheme == "https" or (not parts.scheme and wants_tls)
    if secure:
        _check_certificates(ca, cert, key)
    usual_port = {"https": 443, "http": 80}.get(parts.scheme, GRPC_PORT if protocol == "grpc" else HTTP_PORT)
    as_given = url is None and bool(_own_variable(signal, "ENDPOINT"))
    return Destination(
        signal=signal,
        protocol=protocol,
        host=parts.hostname or "",
        port=parts.port or usual_port,
        path="" if protocol == "grpc" else _http_path(signal, parts, as_given=as_given),
        secure=secure,
        headers=_headers(signal, settings),
        ca=ca,
        cert=cert,
        key=key,
        gzip=(variable(signal, "COMPRESSION") or "").lower() == "gzip",
        timeout=_timeout(signal),
    )


def _own_variable(signal: Signal, name: str) -> str | None:
    return os.environ.get(f"{PREFIX}{signal.name.upper()}_{name}", "").strip() or None


def _path(text: str | None) -> Path | None:
    return Path(text) if text else None


def _parse(text: str) -> SplitResult:
    if "@" in text.partition("?")[0]:
        raise ConfigError("The backend's URL holds a user name. Put credentials in export_headers instead.")
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.scheme in ("", "http", "https", "grpc") and parts.hostname and parts.port != 0 and " " not in text:
            return parts
    except ValueError:
        pass
    raise ConfigError(
        f"{text.partition('?')[0]}: not the address of an OTLP backend. "
        "Write it as localhost:4317, https://host:4317 or http://host:4318/v1/traces."
    )


def _protocol(signal: Signal, parts: SplitResult, settings: ExportSettings, *, variable_first: bool) -> str:
    if settings.protocol:
        return settings.protocol
    named = variable(signal, "PROTOCOL")
    if named and named not in _PROTOCOLS:
        raise ConfigError(f"{PREFIX}PROTOCOL: {named} is not a protocol. Write grpc, http/protobuf or http/json.")
    if named and variable_first:
        return named
    if parts.path.rstrip("/").endswith((TRACES.path, signal.path)) or parts.port == HTTP_PORT:
        return "http/json" if named == "http/json" else "http"
    return "grpc" if parts.scheme == "grpc" else named or "grpc"


def _http_path(signal: Signal, parts: SplitResult, *, as_given: bool) -> str:
    base = parts.path.rstrip("/").removesuffix(TRACES.path).removesuffix(signal.path)
    path = (parts.path or "/") if as_given else base + signal.path
    return f"{path}?{parts.query}" if parts.query else path


def _headers(signal: Signal, settings: ExportSettings) -> dict[str, str]:
    # The SDK's parser is not used: it logs a malformed header, key and all, and carries on without it.
    pairs = [pair.partition("=") for pair in (variable(signal, "HEADERS") or "").split(",") if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise ConfigError(f"{PREFIX}HEADERS: a header has no value. Write name=value,name=value.")
    headers = {unquote(name).strip().lower(): unquote(value).strip() for name, _, value in pairs}
    headers |= {name.lower(): value.get_secret_value().strip() for name, value in settings.export_headers.items()}
    if not all(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value) for name, value in headers.items()):
        raise ConfigError(
            f"export_headers or {PREFIX}HEADERS: a header cannot be sent. "
            "Use letters, digits and dashes in a name, and printable ASCII in a value."
        )
    return headers


def _timeout(signal: Signal) -> float:
    text = variable(signal, "TIMEOUT") or ""
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text) or not float(text):
        return DEFAULT_TIMEOUT_SECONDS
    # The specification says milliseconds, and the Python SDK reads seconds. No one means under 100 ms.
    return float(text) / 1000 if float(text) >= 100 else float(text)


def _check_certificates(ca: Path | None, cert: Path | None, key: Path | None) -> None:
    if key and not cert:
        raise ConfigError(f"{key}: a private key needs its certificate. Set export_cert too.")
    load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ca, cert, key)


def load_certificates(context: ssl.SSLContext, ca: Path | None, cert: Path | None, key: Path | None) -> None:
    """Raises ConfigError, naming the file."""
    try:
        if ca:
            context.load_verify_locations(ca)
    except OSError as error:
        raise ConfigError(f"{ca}: {_problem(error)}. Give a certificate authority in PEM format.") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        cure = "Give a certificate and its own key in PEM format, with no passphrase."
        raise ConfigError(f"{cert}, {key or 'no key file'}: {_problem(error)}. {cure}") from None


def _problem(error: OSError) -> str:
    return "not usable for TLS" if isinstance(error, ssl.SSLError) else str(error.strerror)
