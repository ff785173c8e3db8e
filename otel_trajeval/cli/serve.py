"""`trajeval serve`: runs the receiver until it is told to stop."""

import logging
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import complain
from otel_trajeval.errors import ConfigError

if TYPE_CHECKING:
    from otel_trajeval.live.worker import Worker
    from otel_trajeval.settings import Settings


def _file(description: str) -> Any:
    return Option(metavar="FILE", help=description, show_default=False)


def _address(protocol: str, port: int) -> Any:
    description = f"Where to listen for OTLP over {protocol}, or none.  [default: 127.0.0.1:{port}]"
    return Option(metavar="HOST:PORT", help=description, show_default=False)


Grpc = Annotated[str | None, _address("gRPC", 4317)]
Http = Annotated[str | None, _address("HTTP", 4318)]
Forward = Annotated[str | None, Option(metavar="URL", help="The OTLP backend for spans and verdicts.")]
WriteBack = Annotated[
    str | None,
    Option(metavar="BACKEND", help="Also annotate traces in this backend, such as phoenix+http://HOST:PORT/NAME."),
]
Ui = Annotated[bool, Option("--ui", help="Serve the live page too, on a port of its own.")]
UiListen = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Where to serve it.  [default: 127.0.0.1:4320]", show_default=False)
]
TokenFile = Annotated[Path | None, _file("Senders must give one of these bearer tokens.")]
TlsCert = Annotated[Path | None, _file("Serve TLS on both ports with this certificate.")]
TlsKey = Annotated[Path | None, _file("Its private key.")]
TlsClientCa = Annotated[Path | None, _file("Senders must show a certificate from this authority.")]
Insecure = Annotated[bool, Option("--insecure", help="Listen beyond loopback with neither tokens nor TLS.")]


def serve(
    context: Context,
    grpc: Grpc = None,
    http: Http = None,
    forward: Forward = None,
    write_back: WriteBack = None,
    protocol: options.Protocol = None,
    delivery: options.Delivery = None,
    emit: options.Emit = None,
    data_dir: options.DataDir = None,
    store: options.Store = None,
    ui: Ui = False,
    ui_listen: UiListen = None,
    trace_url: options.TraceUrl = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    policy: options.Policy = None,
    rules: options.Rules = None,
    rubric: options.Rubric = None,
    budget: options.Budget = None,
    second_look: options.SecondLook = False,
    group_by: options.GroupBy = None,
    sampling: options.Sampling = None,
    sample_share: options.SampleShare = None,
    max_usd_per_day: options.MaxUsd = None,
    max_tokens_per_day: options.MaxTokens = None,
    token_file: TokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: TlsClientCa = None,
    insecure: Insecure = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Receive OTLP, evaluate the agent runs, and forward both.

    On SIGTERM or Ctrl-C it finishes its work. A second signal stops it at once, and the next start resumes the work.
    """
    _run(options.settings_from(context.params))


def _run(settings: "Settings") -> None:
    # gRPC's own lines about each failed handshake or bind would bury ours.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from otel_trajeval.receiver.service import Receiver

    logger = logging.getLogger("otel_trajeval")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    receiver = Receiver(settings)
    page = _start_page(receiver.settings, receiver.http_url) if settings.ui else None
    signals = _catch_signals()
    receiver.start()
    while not (signals or receiver.has_failed):
        time.sleep(0.1)
        if page and not page.is_alive:
            page = None
            logger.error("the page's process has ended. Spans are still taken. Restart, or run `trajeval ui`.")
    receiver.stop()
    # Everything is on disk, and a normal exit would wait for any thread that a sender or the model still holds.
    os._exit(int(receiver.has_failed))


def _start_page(settings: "Settings", otlp: str | None) -> "Worker":
    """Serve the page from a process that ends with this one, so that no reader takes time from the senders."""
    from otel_trajeval.live.worker import Worker, WorkerError
    from otel_trajeval.settings import doubt_about

    if doubt := doubt_about(settings.trace_url):
        complain(doubt)
    page = Worker()
    try:
        page.start(_PageService, settings, otlp)
    except WorkerError as error:
        raise ConfigError(str(error)) from None
    complain(f"the page is at {page.call('url')}")
    return page


class _PageService:
    """What the page's process runs."""

    def __init__(self, settings: "Settings", otlp: str | None) -> None:
        from otel_trajeval.ui import PageServer

        # A worker passes its log on only with an answer, and nobody calls this one again.
        logging.getLogger("otel_trajeval").handlers = [_StderrHandler()]
        self._server = PageServer(settings, settings.ui_listen, otlp=otlp, flag="--ui-listen")

    def url(self) -> str:
        return self._server.url


def _catch_signals() -> list[int]:
    """Return a list that gains the first SIGINT or SIGTERM. A second one takes its default action."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        caught.append(number)
        for kind in (signal.SIGINT, signal.SIGTERM):
            signal.signal(kind, signal.SIG_DFL)

    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, catch)
    return caught


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A closed pipe is no reason to stop forwarding.
        with suppress(OSError):
            complain(record.getMessage())
