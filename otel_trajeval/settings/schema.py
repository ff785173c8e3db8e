"""Every setting, with its default and its limits. docs/configuration.md is generated from these classes."""

import re
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field, SecretStr, field_validator

from otel_trajeval.settings.trace_links import checked_trace_url
from otel_trajeval.util.yaml import Strict

MIB = 1024 * 1024


class AssemblySettings(Strict):
    """Assembly and delivery"""

    delivery: Literal["markers", "annotate"] = Field(
        "markers", description="Add the verdict as new spans, or hold the trace and write it on the original spans."
    )
    root_grace_seconds: float = Field(
        10, ge=0, description="How long to wait for the rest of a trace after its root or a late span has arrived."
    )
    remote_root_seconds: float = Field(
        60, ge=0, description="The quiet after which the receiver closes a trace whose root has a remote parent."
    )
    idle_seconds: float = Field(
        600, gt=0, description="The quiet after which a trace whose root is not known to be open closes as partial."
    )
    conversation_idle_seconds: float = Field(
        600, gt=0, description="The quiet after which a conversation closes, with `group_by: conversation`."
    )
    max_age_seconds: float = Field(
        3600, gt=0, description="A run that is still open at this age is checked as it stands, and again when it ends."
    )
    max_hold_seconds: float = Field(
        180, gt=0, description="With `annotate`, how long a closed trace waits for its verdict before it goes unjudged."
    )
    max_trace_bytes: int = Field(
        128 * MIB, ge=1, description="A run that grows past this size closes as partial. Replayed history counts once."
    )
    max_open_traces: int = Field(
        100_000, ge=1, description="Past this many open traces, the oldest closes. Those with no agent go first."
    )
    shutdown_seconds: float = Field(
        30, gt=0, le=86_400, description="How long the processor or the receiver may take to finish when it is stopped."
    )


MIN_BUDGET = 1000
DEFAULT_USD_PER_DAY = 25
DEFAULT_TOKENS_PER_DAY = 5_000_000


class Price(Strict):
    """Dollars per million tokens."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)


class EvaluationSettings(Strict):
    """Evaluation"""

    judge: str = Field(
        "offline", description="`offline`, or a [provider](providers.md) and a model, as in `openai:MODEL`."
    )
    judge_url: str | None = Field(None, description="The base URL of a compatible server. A local one needs no key.")
    judge_api_key: SecretStr | None = Field(
        None, description="The key for `judge_url`, or for the provider in place of its variable."
    )
    judge_headers: dict[str, SecretStr] | None = Field(
        None, description="More headers for the judge's server. Like the key, they go only to their own address."
    )
    judge_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        None, description="How hard the model thinks. By default the model decides."
    )
    judge_timeout_seconds: float = Field(
        300, gt=0, le=86_400, description="The deadline for one call to the judge, retries included. A day at most."
    )
    judge_max_tokens: int = Field(16_000, ge=64, description="The most that the judge may write, thinking included.")
    policy: Path | None = Field(None, description="A policy file.")
    rules: str | None = Field(None, description="A rule profile: a file, or the name of one that is shipped.")
    rubric: Path | None = Field(None, description="A rubric file, in place of the built-in rubric.")
    budget: int = Field(50_000, ge=MIN_BUDGET, description="The most characters of a run that the judge sees.")
    second_look: bool = Field(
        False, description="Judge a short text first, and ask once more only where the judge needs more or is unsure."
    )
    disabled_detectors: tuple[str, ...] = Field((), description="The detectors to switch off, by name.")
    max_failure_steps: int = Field(5, ge=1, le=50, description="The most steps that a judge may blame.")
    sampling: Literal["all", "share", "suspicious"] = Field(
        "all", description="Which runs go to the model: all, a fixed share, or the suspicious and a share of the rest."
    )
    sample_share: float = Field(0.1, ge=0, le=1, description="That share, chosen by trace id.")

    @property
    def uses_model(self) -> bool:
        return self.judge != "offline"

    @property
    def judge_model(self) -> str:
        return self.judge.partition(":")[2]

    @field_validator("judge")
    @classmethod
    def _provider_and_model(cls, spec: str) -> str:
        provider, _, model = spec.partition(":")
        if spec != "offline" and not (provider and model):
            raise ValueError(f"{spec!r} is not a judge. Write offline or PROVIDER:MODEL, as in openai:gpt-5")
        return spec

    @field_validator("judge_url")
    @classmethod
    def _http_url(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError("it must start with http:// or https://, as in http://127.0.0.1:8080/v1")
        return url

    @field_validator("judge_headers")
    @classmethod
    def _valid_headers(cls, headers: dict[str, SecretStr] | None) -> dict[str, SecretStr] | None:
        # A bad name is not quoted, since it may be a whole `name: secret` line.
        for name, value in (headers or {}).items():
            if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
                raise ValueError('a header\'s name holds a space or a separator. Write {"X-Team": "search"}')
            if not re.fullmatch("[ -~]*", value.get_secret_value().strip()):
                raise ValueError(f"the value of {name} holds a character that no header has. Copy it again")
        return headers


class SpendSettings(Strict):
    """Spend"""

    max_usd_per_day: float | None = Field(
        None,
        ge=0,
        description="A hard cap on the judge's cost in a UTC day, or `inf` for none. With neither cap set, it is "
        f"${DEFAULT_USD_PER_DAY}, or {DEFAULT_TOKENS_PER_DAY:,} tokens of a remote model whose price is unknown.",
    )
    max_tokens_per_day: int | None = Field(None, ge=0, description="A hard cap on the judge's tokens in a UTC day.")
    prices: dict[str, Price] = Field(
        {}, description="Dollars per million `input` and `output` tokens, by model, over the built-in prices."
    )
    judge_concurrency: int = Field(4, ge=1, le=256, description="The most judge calls under way at once.")
    judge_cache: bool = Field(True, description="Whether a prompt that was answered before is answered from the cache.")
    breaker_failures: int = Field(5, ge=1, description="Calls stop after this many failures in a row.")
    breaker_seconds: float = Field(30, gt=0, description="How long they stop, before one call tests the provider.")
    data_dir: Path | None = Field(
        None,
        description="Where the spool, the spend ledger, the judge's cache and conversations' approvals are kept. "
        "The receiver's default is `trajeval` in `$XDG_STATE_HOME` or `~/.local/state`. "
        "Elsewhere only the ledger and the processor's approvals go there by default, and the rest is in memory.",
    )

    @property
    def has_default_cap(self) -> bool:
        return self.max_usd_per_day is None and self.max_tokens_per_day is None


class ServiceSettings(Strict):
    """Services"""

    services: dict[str, EvaluationSettings] = Field(
        {}, description="Evaluation settings that differ for a `service.name`."
    )


class ExportSettings(Strict):
    """Export"""

    emit: Literal["all", "verdicts"] = Field("all", description="Send the original spans too, or only the verdicts.")
    protocol: Literal["grpc", "http", "http/protobuf", "http/json"] | None = Field(
        None,
        description="The backend's OTLP protocol. By default HTTP if the URL has a path or port 4318, "
        "else `OTEL_EXPORTER_OTLP_PROTOCOL`, else gRPC.",
    )
    export_headers: dict[str, SecretStr] = Field(
        {},
        description="Headers for the backend, over those of `OTEL_EXPORTER_OTLP_HEADERS`, "
        "which go only to `OTEL_EXPORTER_OTLP_ENDPOINT`.",
    )
    export_ca: Path | None = Field(
        None, description="The backend's certificate authority, in place of `OTEL_EXPORTER_OTLP_CERTIFICATE`."
    )
    export_cert: Path | None = Field(
        None, description="Our certificate for mutual TLS, in place of `OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE`."
    )
    export_key: Path | None = Field(None, description="Its private key, in place of `OTEL_EXPORTER_OTLP_CLIENT_KEY`.")
    write_back: str | None = Field(
        None,
        description="A [backend](backends.md) in whose own form the processor or the receiver also writes each "
        "verdict, as in `phoenix+http://localhost:6006/shop`.",
    )
    max_export_bytes: int = Field(
        4_000_000, ge=1024, description="Larger requests are split. gRPC servers take 4 MiB unless told otherwise."
    )


SecretKind = Literal["key", "token", "password", "email", "phone", "card"]


class PrivacySettings(Strict):
    """Privacy"""

    redact: tuple[SecretKind, ...] = Field(
        get_args(SecretKind), description="The kinds of value that become placeholders. An empty list hides none."
    )
    redact_patterns: dict[str, str] = Field(
        {},
        description="Your own kinds: a name for each, and an RE2 pattern. Of its groups, the first to match is hidden.",
    )
    encryption_key: SecretStr | None = Field(None, description="Encrypts the content in the store and in `data_dir`.")

    def revealed_key(self) -> str | None:
        return self.encryption_key.get_secret_value() if self.encryption_key else None

    @field_validator("redact_patterns")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, str]) -> dict[str, str]:
        from otel_trajeval.util.regex import compile_regex

        for name, pattern in patterns.items():
            if not re.fullmatch("[a-z][a-z0-9_]{0,31}", name):
                raise ValueError(f"the name {name!r} must be up to 32 lower-case letters, digits and underscores")
            try:
                compiled = compile_regex(pattern)
            except ValueError as error:
                raise ValueError(f"the pattern for {name} is {error}") from None
            if compiled.fullmatch(""):
                raise ValueError(f"the pattern for {name} matches the empty text. Make it need a character")
        return patterns


class ProcessorSettings(Strict):
    """Processor"""

    receiver: str | None = Field(None, description="The OTLP address of a receiver that evaluates in our place.")
    max_buffer_bytes: int = Field(256 * MIB, ge=1, description="The most span data that the processor holds.")
    finish_on_sigterm: bool = Field(
        True, description="Send the last verdicts, for up to 5 s, before SIGTERM ends the application."
    )
    evaluate_in: Literal["process", "thread"] = Field(
        "process", description="Where the processor evaluates runs. A child process leaves the GIL alone."
    )


class ReadingSettings(Strict):
    """Reading"""

    group_by: Literal["trace", "conversation"] = Field("trace", description="What counts as one run.")
    root_selector: str | None = Field(
        None,
        description="Makes a run of each span that matches: a span name or `attribute=value`, with `*` as a wildcard.",
    )


class ReceiverSettings(Strict):
    """Receiver"""

    grpc: str = Field("127.0.0.1:4317", description="Where to listen for OTLP over gRPC, or `none`.")
    http: str = Field("127.0.0.1:4318", description="Where to listen for OTLP over HTTP, or `none`.")
    forward: str | None = Field(
        None, description="The backend for spans and verdicts. By default `OTEL_EXPORTER_OTLP_ENDPOINT`, if set."
    )
    tokens: list[SecretStr] = Field([], description="Bearer tokens, of which a sender must give one.")
    token_file: Path | None = Field(None, description="A file of more such tokens, one on each line.")
    tls_cert: Path | None = Field(None, description="The certificate chain with which both ports speak TLS.")
    tls_key: Path | None = Field(None, description="Its private key.")
    tls_client_ca: Path | None = Field(None, description="Senders must show a certificate from this authority.")
    insecure: bool = Field(False, description="Allows listening beyond loopback with neither tokens nor TLS.")
    group_issues: bool = Field(
        True, description="With a model and a store, have the model put new failures in issues, under the same cap."
    )
    ui: bool = Field(False, description="Serve the live page of the store too.")
    ui_listen: str = Field("127.0.0.1:4320", description="Where to serve it.")
    max_request_bytes: int = Field(
        64 * MIB, ge=1024, le=512 * MIB, description="The largest request that is taken, after decompression."
    )
    max_spool_bytes: int = Field(
        4096 * MIB, ge=1024, description="Past this much in the spool, compressed, senders are told to retry."
    )
    workers: int | None = Field(
        None, ge=1, le=256, description="Processes that evaluate. By default one for each core, from 2 to 4."
    )
    worker_timeout_seconds: float = Field(
        120, gt=0, le=86_400, description="A run that takes longer than this to read and check ends as `not_evaluated`."
    )
    judge_backlog_seconds: float = Field(
        900, ge=0, description="A run that has waited this long for the model gets the deterministic checks alone."
    )
    metrics_url: str | None = Field(
        None, description="Where to send our own metrics by OTLP. By default `OTEL_EXPORTER_OTLP_METRICS_ENDPOINT`."
    )


class StoreSettings(Strict):
    """Store and reports"""

    store: Path | None = Field(None, description="A folder in which verdicts and redacted trajectories are kept.")
    retention_days: float = Field(
        30,
        gt=0,
        le=1_000_000,
        description="How long they and the content in `data_dir` are kept, from when they were stored. "
        "A store remembers the last value given. A labelled run is kept until `trajeval purge` deletes it.",
    )
    trace_url: str | None = Field(
        None, description="Links the page to traces: Jaeger's address, or any URL with `{trace_id}` in it."
    )
    ui_token_file: Path | None = Field(
        None, description="Lasting tokens for the live page, one on each line. Senders' tokens do not open it."
    )
    ui_hosts: tuple[str, ...] = Field(
        (), description="More host names under which the live page is reached, such as a proxy's."
    )

    @field_validator("trace_url")
    @classmethod
    def _link_to_a_trace(cls, url: str | None) -> str | None:
        return None if url is None else checked_trace_url(url)


class AlertSettings(Strict):
    """Alerts"""

    alert_webhook: SecretStr | None = Field(
        None, description="The webhook that is [told](alerts.md) of new and regressed issues, and of violations."
    )
    alert_period_seconds: float = Field(
        3600, ge=0, le=366 * 86_400, description="The least time between two messages about one issue."
    )

    @field_validator("alert_webhook")
    @classmethod
    def _webhook_url(cls, secret: SecretStr | None) -> SecretStr | None:
        # The address is not quoted, since whoever has it can post.
        url = secret.get_secret_value().strip() if secret else ""
        if url and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", url, re.ASCII):
            raise ValueError("not a webhook's address. Write https://HOST/PATH, with no spaces and no login")
        return SecretStr(url) if url else None
