"""Checks the receiver's settings, wires its parts together, starts them and drains them."""

import logging
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import SecretStr

from otel_trajeval.errors import ConfigError, describe
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.issues.alerts import Alerts
from otel_trajeval.live import Revisions
from otel_trajeval.live.write_back import WriteBackQueue
from otel_trajeval.llm import describe_cap
from otel_trajeval.otlp import LOGS, TRACES, Sender, variable
from otel_trajeval.pipeline import Snapshot
from otel_trajeval.receiver import log
from otel_trajeval.receiver.access import Access, Address, listen_address
from otel_trajeval.receiver.approvals import ApprovalTracker
from otel_trajeval.receiver.assembly import SpoolAssembler, SpoolLimits
from otel_trajeval.receiver.backlog import Backlog
from otel_trajeval.receiver.forwarder import Forwarder
from otel_trajeval.receiver.grouper import BackgroundGrouper
from otel_trajeval.receiver.grpc import GrpcServer
from otel_trajeval.receiver.http import HttpServer
from otel_trajeval.receiver.intake import INSTANCE_HEADER, Intake
from otel_trajeval.receiver.jobs import FinishedJob, tune_memory
from otel_trajeval.receiver.metrics import Metrics, MetricsExporter, wants_metrics
from otel_trajeval.receiver.scheduler import JobRunner, JudgeQueue, VerdictWriter
from otel_trajeval.receiver.spool import Spool
from otel_trajeval.settings import Settings
from otel_trajeval.store import ConversationLog, state_dir
from otel_trajeval.util.background import close_all

logger = logging.getLogger("otel_trajeval.receiver")

REVISION_BYTES = 128 << 20
"""The memory for the spans and verdicts of closed runs, which late spans may revise."""
# The shares of the shutdown deadline by which each stage ends, so that the last always has time to send spans.
_REQUESTS_END, _JUDGING_ENDS = 0.1, 0.7


@dataclass(frozen=True)
class ReceiverConfig:
    """The receiver's settings, checked and with their defaults filled in."""

    settings: Settings
    """Its `forward` is None only if nothing is forwarded."""
    data_dir: Path
    instance: str
    grpc: Address | None
    http: Address | None
    access: Access
    sender: Sender | None
    workers: int


def resolve_config(settings: Settings) -> ReceiverConfig:
    """Check the settings before anything is opened. Raises ConfigError."""
    if settings.delivery == "annotate" and settings.emit == "verdicts":
        raise ConfigError(
            "--delivery annotate writes on the original spans, which --emit verdicts leaves out. Drop one."
        )
    grpc, http = listen_address("--grpc", settings.grpc), listen_address("--http", settings.http)
    addresses = [address for address in (grpc, http) if address]
    if not addresses:
        raise ConfigError("--grpc and --http are both none, so nothing could be received. Give one an address.")
    if grpc and http and grpc.port and grpc.is_reached_at(str(http.ip), http.port):
        raise ConfigError(f"--grpc and --http are both {http}. Give each a port of its own.")
    instance, data_dir = secrets.token_hex(8), settings.data_dir or state_dir()
    sender = _sender(settings, addresses, instance)
    # With no backend, the verdicts would otherwise be nowhere.
    needs_store = not sender or settings.ui or settings.alert_webhook
    filled = {
        "data_dir": data_dir,
        "forward": str(sender.destination()) if sender else None,
        "store": settings.store or (data_dir / "store" if needs_store else None),
    }
    workers = settings.workers or min(max(os.cpu_count() or 1, 2), 4)
    access = Access(settings, addresses)
    return ReceiverConfig(settings.model_copy(update=filled), data_dir, instance, grpc, http, access, sender, workers)


def _sender(settings: Settings, addresses: list[Address], instance: str) -> Sender | None:
    """Return the sender to the backend, if there is a backend. Raises ConfigError if it is this receiver."""
    if not (settings.forward or variable(TRACES, "ENDPOINT")):
        return None
    headers = settings.export_headers | {INSTANCE_HEADER: SecretStr(instance)}
    sender = Sender(settings.forward or None, settings.model_copy(update={"export_headers": headers}))
    for backend in (sender.destination(TRACES), sender.destination(LOGS)):
        if own := next((address for address in addresses if address.is_reached_at(backend.host, backend.port)), None):
            if settings.forward:
                raise ConfigError(
                    f"--forward {backend.address}: that is this receiver itself ({own.flag} {own}), so spans would "
                    "go round in a loop. Give your backend's address. If it uses this port, move one of the two."
                )
            # The variable is meant for the applications in this shell.
            logger.info("OTEL_EXPORTER_OTLP_ENDPOINT names this receiver itself, so it is not taken as the backend.")
            return None
    return sender


class Receiver:
    """The service that `trajeval serve` runs. Making one binds the ports and locks the data folder.

    Raises:
        ConfigError: A setting is wrong, or a port or the folder is taken.
        InputError: The spool cannot be read.
    """

    def __init__(self, settings: Settings) -> None:
        self._config = config = resolve_config(settings)
        self._settings = settings = config.settings
        self._write_backs = WriteBackQueue(settings, log) if settings.write_back else None
        self._spool = spool = Spool(config.data_dir, settings)
        self._backlog = backlog = Backlog(settings)
        metrics = Metrics()
        snapshot = Snapshot()
        with snapshot.in_use():
            self._evaluator = RunEvaluator(settings, on_store_error=partial(log.warn, kind="store"))
        revisions = Revisions(REVISION_BYTES, max_trace_bytes=settings.max_trace_bytes)
        approvals = ApprovalTracker(ConversationLog(settings) if settings.has_policy else None)
        self._assembler = SpoolAssembler(settings, spool, backlog, revisions, approvals, metrics)
        self._limits = SpoolLimits(settings, spool, self._assembler, backlog, metrics)
        self._writer = VerdictWriter(settings, spool, backlog, revisions, approvals, metrics, self._pass_on)
        self._alerts = Alerts(settings, log) if settings.alert_webhook else None
        if self._alerts:
            self._alerts.check()
        self._deliveries = metrics.deliveries = [part for part in (self._alerts, self._write_backs) if part]
        uses_model = any(own.uses_model for own in (settings, *settings.services.values()))
        wants_grouping = uses_model and settings.store and settings.group_issues
        # A failure that was still ungrouped at the last shutdown has not had its alert.
        resumes = bool(self._alerts and self._alerts.were_on_before)
        self._groupers = (
            [BackgroundGrouper(settings, metrics, self._alert, reports_earlier=resumes)] if wants_grouping else []
        )
        self._judge_queue = JudgeQueue(settings, self._evaluator, spool, backlog, metrics, self._writer.take)
        self._runners = [
            JobRunner(settings, snapshot, spool, backlog, self._judge_queue.take) for _ in range(config.workers)
        ]
        self._forwarders = [Forwarder(kind, config.sender, spool, metrics) for kind in (TRACES, LOGS) if config.sender]
        self._exporters = [MetricsExporter(metrics, settings, config.instance)] if wants_metrics(settings) else []
        intake = Intake(settings, spool, config.access, metrics, config.instance)
        self._servers: dict[str, GrpcServer | HttpServer] = {}
        if config.grpc:
            self._servers["grpc"] = GrpcServer(config.grpc, intake, settings)
        if config.http:
            self._servers["http"] = HttpServer(config.http, intake, spool.has_room)
        self._threads: dict[Callable[[], None], threading.Thread] = {}
        self._stopped = False
        self.has_failed = False
        """A part has died. It is better to exit and be restarted than to go on taking spans."""

    @property
    def settings(self) -> Settings:
        """The settings, with the store and the other defaults filled in."""
        return self._settings

    @property
    def http_url(self) -> str | None:
        server = self._servers.get("http")
        return f"{'https' if self._config.access.tls else 'http'}://{server.address}" if server else None

    def start(self) -> None:
        # A request releases the GIL several times on its way to the disk, and waits this long to get it back.
        sys.setswitchinterval(0.001)
        tune_memory()
        for run in (
            self._assembler.run,
            self._limits.run,
            self._writer.run,
            *(runner.run for runner in self._runners),
            *(exporter.run for exporter in self._exporters),
            *(grouper.run for grouper in self._groupers),
            *self._forwarding(),
        ):
            self._spawn(run)
        for _ in range(self._settings.judge_concurrency):
            self._spawn(self._judge_queue.ask_model)
        for delivery in self._deliveries:
            delivery.start()
        for server in self._servers.values():
            server.start()
        if cap := describe_cap(self._settings):
            logger.info(cap)
        logger.info(self._description())

    def stop(self) -> None:
        """Drain within the deadline. What is not finished stays in the spool for the next start."""
        began, allowed = time.monotonic(), self._settings.shutdown_seconds

        def left(share: float = 1.0) -> float:
            return max(began + allowed * share - time.monotonic(), 0)

        for server in self._servers.values():
            server.stop(left(_REQUESTS_END))
        self._limits.stop()
        for grouper in self._groupers:
            grouper.stop()
        self._assembler.drain()
        self._join([self._assembler.run], lambda: left(_JUDGING_ENDS))
        self._backlog.wait_until_empty(left(_JUDGING_ENDS))
        for runner in self._runners:
            runner.stop()
        self._spool.release_all()
        for forwarder in self._forwarders:
            forwarder.drain()
        self._join(self._forwarding(), left)
        close_all(self._deliveries, time.monotonic() + left())
        for exporter in self._exporters:
            exporter.stop()
        self._join([exporter.run for exporter in self._exporters], left)
        self._close()

    def _pass_on(self, done: FinishedJob) -> None:
        """Give saved verdicts to the parts that act on them. None of those waits."""
        if self._write_backs:
            for scores in done.write_backs:
                self._write_backs.add(scores)
        for verdict in done.verdicts:
            if verdict.outcome == "fail":
                self._alert([verdict.trajectory_id])
                for grouper in self._groupers:
                    grouper.add(verdict)

    def _alert(self, run_ids: Iterable[str]) -> None:
        if self._alerts:
            self._alerts.add(run_ids)

    def _forwarding(self) -> list[Callable[[], None]]:
        return [run for forwarder in self._forwarders for run in (forwarder.send_new, forwarder.send_retries)]

    def _close(self) -> None:
        self._stopped = True
        if unfinished := self._spool.reader.used_bytes():
            logger.info("stopped, with %s bytes in the spool for the next start", f"{unfinished:,}")
        if self._config.sender:
            self._config.sender.close()
        self._spool.close()
        self._evaluator.close()

    def _spawn(self, run: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                run()
            except Exception as error:
                if not self._stopped:
                    logger.error("%s failed: %s. Acknowledged spans are kept.", run.__qualname__, describe(error))
                    self.has_failed = True

        # A daemon thread cannot hold up the exit, even if it is in a call to the model.
        self._threads[run] = threading.Thread(target=guarded, name=run.__qualname__, daemon=True)
        self._threads[run].start()

    def _join(self, runs: Iterable[Callable[[], None]], left: Callable[[], float]) -> None:
        for run in runs:
            self._threads[run].join(left())

    def _description(self) -> str:
        settings = self._settings
        ports = " and ".join(f"{name} {server.address}" for name, server in self._servers.items())
        output = f"forwarding to {settings.forward}" if settings.forward else f"verdicts go to {settings.store}"
        if self._write_backs:
            output += f"; writing back to {self._write_backs.title}"
        elif not settings.forward:
            output += " only"
        if settings.forward and settings.store:
            output += f"; store {settings.store}"
        return f"ready, listening on {ports}; {output}; judge {settings.judge}; data in {settings.data_dir}"
