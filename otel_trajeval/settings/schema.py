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
        10, ge=0, description="How long to wait for more spans after the root or a late span arrives."
    )
    remote_root_seconds: float = Field(
        60,
        ge=0,
        description="The receiver closes a trace whose root has a remote parent after this long without a span.",
    )
    idle_seconds: float = Field(
        600,
        gt=0,
        description="A trace closes as partial after this long without a span, unless its root is known to be open.",
    )
    conversation_idle_seconds: float = Field(
        600, gt=0, description="With `group_by: conversation`, a conversation closes after this long without a span."
    )
    max_age_seconds: float = Field(
        3600, gt=0, description="A run that is still open at this age is checked, and checked again when it ends."
    )
    max_hold_seconds: float = Field(
        180,
        gt=0,
        description="With `annotate`, how long a closed trace waits for its verdict before it is sent without one.",
    )
    max_trace_bytes: int = Field(
        128 * MIB, ge=1, description="A larger run closes as partial. Replayed history counts once."
    )
    max_open_traces: int = Field(
        100_000, ge=1, description="Beyond this number the oldest trace closes, starting with those that have no agent."
    )
    shutdown_seconds: float = Field(
        30, gt=0, le=86_400, description="How long the processor or receiver may take to stop."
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
        "offline", description="`offline`, or a [provider](providers.md) and model, such as `openai:MODEL`."
    )
    judge_url: str | None = Field(None, description="The base URL of a compatible server.")
    judge_api_key: SecretStr | None = Field(
        None, description="The key for `judge_url`, or for the provider instead of its usual variable."
    )
    judge_headers: dict[str, SecretStr] | None = Field(None, description="Extra HTTP headers for the judge's server.")
    judge_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        None, description="The reasoning effort. By default the model decides."
    )
    judge_timeout_seconds: float = Field(
        300, gt=0, le=86_400, description="The deadline for one judge call, including retries."
    )
    judge_max_tokens: int = Field(16_000, ge=64, description="The judge's output limit, including reasoning.")
    policy: Path | None = Field(None, description="A [policy](policy.md) file.")
    rules: str | None = Field(None, description="A rule profile's file, or the name of a built-in profile.")
    rubric: Path | None = Field(None, description="A rubric file that replaces or extends the built-in one.")
    budget: int = Field(50_000, ge=MIN_BUDGET, description="How many characters of a run the judge sees.")
    second_look: bool = Field(
        False, description="Judge a short version first, and ask again only if the judge is unsure or needs more."
    )
    disabled_detectors: tuple[str, ...] = Field((), description="The names of detectors to turn off.")
    max_failure_steps: int = Field(5, ge=1, le=50, description="How many steps a judge may blame.")
    sampling: Literal["all", "share", "suspicious"] = Field(
        "all",
        description="Which runs go to the model: all, a fixed share, or suspicious runs plus a share of the rest.",
    )
    sample_share: float = Field(0.1, ge=0, le=1, description="The share to sample, chosen by trace id.")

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
        description="A hard cap on the judge's cost in a UTC day, or `inf` for none. If neither cap is set, it is "
        f"${DEFAULT_USD_PER_DAY}, or {DEFAULT_TOKENS_PER_DAY:,} tokens for a remote model with no known price.",
    )
    max_tokens_per_day: int | None = Field(None, ge=0, description="A hard cap on the judge's tokens in a UTC day.")
    prices: dict[str, Price] = Field(
        {}, description="Dollars per million `input` and `output` tokens, by model. These override the built-in prices."
    )
    judge_concurrency: int = Field(4, ge=1, le=256, description="How many judge calls may run at once.")
    judge_cache: bool = Field(True, description="Reuse the reply to an identical prompt.")
    breaker_failures: int = Field(5, ge=1, description="Judge calls pause after this many consecutive failures.")
    breaker_seconds: float = Field(30, gt=0, description="How long that pause lasts.")
    data_dir: Path | None = Field(
        None,
        description="The folder for the spool, spend ledger, judge cache and approvals. The default is `trajeval` in "
        "`$XDG_STATE_HOME` or `~/.local/state`. Unless you set it, only the receiver and `--follow` cache there.",
    )

    @property
    def has_default_cap(self) -> bool:
        return self.max_usd_per_day is None and self.max_tokens_per_day is None


class ServiceSettings(Strict):
    """Services"""

    services: dict[str, EvaluationSettings] = Field({}, description="Evaluation settings for each `service.name`.")


class ExportSettings(Strict):
    """Export"""

    emit: Literal["all", "verdicts"] = Field("all", description="Send the original spans too, or only the verdicts.")
    protocol: Literal["grpc", "http", "http/protobuf", "http/json"] | None = Field(
        None,
        description="The backend's OTLP protocol. The default is HTTP if the URL has a path or port 4318, then "
        "`OTEL_EXPORTER_OTLP_PROTOCOL`, then gRPC.",
    )
    export_headers: dict[str, SecretStr] = Field(
        {}, description="Headers for the backend. They override those in `OTEL_EXPORTER_OTLP_HEADERS`."
    )
    export_ca: Path | None = Field(
        None, description="The backend's certificate authority. It overrides `OTEL_EXPORTER_OTLP_CERTIFICATE`."
    )
    export_cert: Path | None = Field(
        None, description="The client certificate for mutual TLS. It overrides `OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE`."
    )
    export_key: Path | None = Field(
        None, description="That certificate's private key. It overrides `OTEL_EXPORTER_OTLP_CLIENT_KEY`."
    )
    write_back: str | None = Field(
        None,
        description="A [backend](guides/backends.md) that gets live verdicts as annotations or scores, such as "
        "`phoenix+http://localhost:6006/shop`.",
    )
    max_export_bytes: int = Field(4_000_000, ge=1024, description="Larger export requests are split.")


SecretKind = Literal["key", "token", "password", "email", "phone", "card"]


class PrivacySettings(Strict):
    """Privacy"""

    redact: tuple[SecretKind, ...] = Field(
        get_args(SecretKind), description="The kinds of value to [redact](privacy.md). An empty list redacts none."
    )
    redact_patterns: dict[str, str] = Field(
        {},
        description="Your own kinds, as names with RE2 patterns. If a pattern has groups, only the first that matches "
        "is hidden.",
    )
    encryption_key: SecretStr | None = Field(None, description="Encrypts the content of the store and `data_dir`.")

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

    receiver: str | None = Field(
        None, description="The OTLP address of a receiver that evaluates runs for the processor."
    )
    max_buffer_bytes: int = Field(256 * MIB, ge=1, description="How much span data the processor may hold.")
    finish_on_sigterm: bool = Field(True, description="On SIGTERM, spend up to 5 seconds sending the last verdicts.")
    evaluate_in: Literal["process", "thread"] = Field(
        "process", description="Where runs are evaluated. A child process does not compete for your application's GIL."
    )


class ReadingSettings(Strict):
    """Reading"""

    group_by: Literal["trace", "conversation"] = Field("trace", description="What counts as one run.")
    root_selector: str | None = Field(
        None,
        description="Treat each matching span as a run. Give a span name or `attribute=value`, with `*` as a wildcard.",
    )


class ReceiverSettings(Strict):
    """Receiver"""

    grpc: str = Field("127.0.0.1:4317", description="Where to listen for OTLP over gRPC, or `none`.")
    http: str = Field("127.0.0.1:4318", description="Where to listen for OTLP over HTTP, or `none`.")
    forward: str | None = Field(
        None, description="The backend for spans and verdicts. By default `OTEL_EXPORTER_OTLP_ENDPOINT`, if set."
    )
    tokens: list[SecretStr] = Field([], description="The bearer tokens that senders may use.")
    token_file: Path | None = Field(None, description="A file of more tokens, one on each line.")
    tls_cert: Path | None = Field(None, description="The TLS certificate chain for both ports.")
    tls_key: Path | None = Field(None, description="That certificate's private key.")
    tls_client_ca: Path | None = Field(None, description="Require client certificates from this authority.")
    insecure: bool = Field(False, description="Allow listening beyond loopback without tokens or TLS.")
    group_issues: bool = Field(
        True, description="With a model and a store, group new failures into [issues](guides/issues.md)."
    )
    ui: bool = Field(False, description="Also serve the page.")
    ui_listen: str = Field("127.0.0.1:4320", description="Where to serve the page.")
    max_request_bytes: int = Field(
        64 * MIB, ge=1024, le=512 * MIB, description="The largest request accepted, after decompression."
    )
    max_spool_bytes: int = Field(
        4096 * MIB, ge=1024, description="The spool's compressed size at which senders are told to retry."
    )
    workers: int | None = Field(
        None, ge=1, le=256, description="The number of evaluation processes. The default is one per core, from 2 to 4."
    )
    worker_timeout_seconds: float = Field(
        120, gt=0, le=86_400, description="A run that takes longer to read and check is `not_evaluated`."
    )
    judge_backlog_seconds: float = Field(
        900, ge=0, description="A run that waits longer for the model gets only the deterministic checks."
    )
    metrics_url: str | None = Field(
        None,
        description="Where to send the receiver's metrics by OTLP each minute. By default "
        "`OTEL_EXPORTER_OTLP_METRICS_ENDPOINT`.",
    )


class StoreSettings(Strict):
    """Store and reports"""

    store: Path | None = Field(None, description="The folder for verdicts and redacted runs.")
    retention_days: float = Field(
        30,
        gt=0,
        le=1_000_000,
        description="How long content stays in the store and `data_dir`. A store remembers the last value given. "
        "Labelled runs stay until `trajeval purge` deletes them.",
    )
    trace_url: str | None = Field(
        None, description="Links runs to your backend: Jaeger's address, or any URL containing `{trace_id}`."
    )
    ui_token_file: Path | None = Field(
        None, description="A file of permanent tokens for [the page](guides/page.md), one on each line."
    )
    ui_hosts: tuple[str, ...] = Field((), description="Other host names that the page answers to, such as a proxy's.")

    @field_validator("trace_url")
    @classmethod
    def _link_to_a_trace(cls, url: str | None) -> str | None:
        return None if url is None else checked_trace_url(url)


class AlertSettings(Strict):
    """Alerts"""

    alert_webhook: SecretStr | None = Field(
        None, description="The webhook for [alerts](guides/alerts.md) on new issues, regressions and violations."
    )
    alert_period_seconds: float = Field(
        3600, ge=0, le=366 * 86_400, description="The minimum time between two alerts about one issue."
    )

    @field_validator("alert_webhook")
    @classmethod
    def _webhook_url(cls, secret: SecretStr | None) -> SecretStr | None:
        # The address is not quoted, since whoever has it can post.
        url = secret.get_secret_value().strip() if secret else ""
        if url and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", url, re.ASCII):
            raise ValueError("not a webhook's address. Write https://HOST/PATH, with no spaces and no login")
        return SecretStr(url) if url else None
