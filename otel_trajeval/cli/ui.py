"""`trajeval ui`: serves the live page of a store until it is told to stop."""

import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import announce_cap, complain


def ui(
    context: Context,
    store: Annotated[Path, Argument(metavar="STORE", help="The store. It need not exist yet.")],
    ui_listen: Annotated[
        str | None, Option("--listen", metavar="HOST:PORT", help="Where to serve the page.  [default: 127.0.0.1:4320]")
    ] = None,
    trace_url: options.TraceUrl = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    policy: options.Policy = None,
    data_dir: options.DataDir = None,
    ui_token_file: Annotated[
        Path | None, Option("--token-file", metavar="FILE", help="Permanent tokens for the page, one on each line.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Serve TLS with this certificate.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Browsers must show a certificate from this authority.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback with neither a token file nor TLS.")
    ] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Read, label and resolve runs in a browser.

    With --judge, the page can also group failures and propose rules for --policy.
    """
    from otel_trajeval.settings import doubt_about
    from otel_trajeval.ui import PageServer

    settings = options.settings_from(context.params)
    stopped, kinds = threading.Event(), (signal.SIGINT, signal.SIGTERM)
    with PageServer(settings, settings.ui_listen) as page:
        for kind in kinds:
            signal.signal(kind, lambda *_: stopped.set())
        complain(f"the page is at {page.url}")
        if doubt := doubt_about(settings.trace_url):
            complain(doubt)
        announce_cap(settings)
        # A wait with no end cannot be interrupted on Windows.
        while not stopped.wait(0.5):
            pass
        # A model's call that is under way is waited for, unless a second signal comes.
        for kind in kinds:
            signal.signal(kind, signal.SIG_DFL)
