"""Tells a webhook of new issues, regressions and violations.

It is given runs as their verdicts are stored, and reads only those, so old runs and a large store cost nothing.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.issues.issue import Issue, own_causes
from otel_trajeval.issues.snapshot import read_issues_of
from otel_trajeval.issues.webhook import Webhook, WebhookError, defused, escaped
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import Settings, trace_link
from otel_trajeval.store.alerts import AlertLog, LastAlert
from otel_trajeval.util.background import BackgroundDelivery, retry_time
from otel_trajeval.util.log import RateLimitedLog
from otel_trajeval.util.text import counted, one_line

MAX_RUNS, MAX_ALERTS = 100_000, 1000
RETRY_SECONDS = 3600.0
MAX_SEPARATE = 5
"""More alerts than this at once share one message."""
BURST, BURST_SECONDS, SPACING_SECONDS = 20, 600.0, 60.0
"""After BURST messages in BURST_SECONDS, messages are SPACING_SECONDS apart, and each holds all that is due."""
_MAX_LINES = 20
_READ_AT_ONCE = 500
_LOST = "an alert was not sent"


@dataclass(frozen=True, slots=True)
class Alert:
    """A possible message about one issue. Whether it is sent depends on the issue's last alert."""

    issue_id: str
    title: str
    details: str
    is_open: bool
    is_violation: bool
    resolved_ns: int | None
    """When the issue was resolved, if it has regressed."""
    made_at: float = field(default_factory=time.monotonic)

    def heading(self, last: LastAlert | None, period_seconds: float) -> str | None:
        """Return what kind of message is due, if any."""
        # A person has resolved it since the last message, so this cannot repeat by itself.
        if self.resolved_ns and self.resolved_ns != (last and last.resolved_ns):
            return "Regressed issue"
        if self.is_violation and last is None and self.is_open:
            return "Policy violation, new issue"
        if self.is_violation and (last is None or time.time_ns() - last.sent_ns >= period_seconds * 1e9):
            return "Policy violation, issue"
        return "New issue" if self.is_open and last is None else None


class Alerts(BackgroundDelivery):
    """Sends alerts from a thread of its own, between `start` and `close`. Call `check` before any run is stored.

    Raises:
        ConfigError: There is no webhook or no store.
    """

    destination = "webhook"

    def __init__(self, settings: Settings, log: RateLimitedLog) -> None:
        super().__init__(log)
        if not settings.alert_webhook:
            raise ConfigError("alerts need a webhook. Set TRAJEVAL_ALERT_WEBHOOK to its address.")
        if not settings.store:
            raise ConfigError("alert_webhook: a store is needed, to know which issues are new. Set store to a folder.")
        self._settings, self._store = settings, settings.store
        self._webhook, self._redactor = Webhook(settings.alert_webhook), Redactor(settings)
        self._opened: AlertLog | None = None
        self._knows_earlier_issues = False
        self._runs: dict[str, object] = {}
        """The failed runs that are still to be read, each with a token that changes if it is added again."""
        self._alerts: dict[str, Alert] = {}
        self._claimed: dict[str, LastAlert | None] = {}
        """The issues of the message that is being posted, with what to restore if it fails."""
        self._sent_at: deque[float] = deque(maxlen=BURST)
        self._failures, self._failed_at, self._not_before = 0, 0.0, 0.0
        self._cause = "the webhook had not answered"

    def check(self) -> None:
        """Open the store now, so that what it holds at this moment counts as old. Raises ConfigError."""
        try:
            self._history()
        except (InputError, sqlite3.Error) as error:
            raise ConfigError(f"alert_webhook: {error}") from None

    def _history(self) -> AlertLog:
        """Open the store on first use, since a forked application makes its `Alerts` on the thread of a request."""
        self._opened = self._opened or AlertLog(self._store, self._settings)
        return self._opened

    @property
    def were_on_before(self) -> bool:
        """Whether an earlier process already sent alerts for this store."""
        return not self._history().is_first

    @property
    def waiting(self) -> int:
        return len(self._runs) + len(self._alerts)

    def add(self, run_ids: Iterable[str]) -> None:
        """Note failed runs that were just stored, or just put in an issue. This never waits."""
        with self._lock:
            for run_id in run_ids:
                self._runs[run_id] = object()
            excess = list(islice(self._runs, max(len(self._runs) - MAX_RUNS, 0)))
            for run_id in excess:
                del self._runs[run_id]
        self._lose("a failed run was not checked for an alert", len(excess), "too many were waiting")
        self._wake.set()

    def _deliver(self) -> float | None:
        self._read_runs()
        now = time.monotonic()
        self._drop([alert for alert in self._alerts.values() if now - alert.made_at > RETRY_SECONDS], self._cause)
        is_busy = len(self._sent_at) == BURST and now - self._sent_at[0] < BURST_SECONDS
        spaced = self._sent_at[-1] + SPACING_SECONDS if is_busy and not self._flushes else 0
        pause = max(self._not_before, self._failed_at + self._pause(self._failures), spaced) - now
        if self._alerts and pause <= 0:
            alerts = list(self._alerts.values())
            self._send(alerts if is_busy or len(alerts) > MAX_SEPARATE else alerts[:1])
        return 0 if self._runs else pause if self._alerts else None

    def _read_runs(self) -> None:
        """Turn waiting runs into the alerts that are due."""
        with self._lock:
            taken = dict(islice(self._runs.items(), _READ_AT_ONCE))
        if not taken:
            return
        try:
            with self._history().delaying_forks():
                issues = read_issues_of(self._store, self._settings, taken)
            self._queue([issue for issue in issues if issue.runs])
        except (InputError, sqlite3.Error) as error:
            self._lose("a failed run was not checked for an alert", len(taken), str(error))
        finally:
            with self._lock:
                for run_id, token in taken.items():
                    if self._runs.get(run_id) is token:
                        del self._runs[run_id]

    def _queue(self, issues: Sequence[Issue]) -> None:
        if not self._knows_earlier_issues and any(issue.record.source == "offline" for issue in issues):
            self._note_earlier_issues()
            self._knows_earlier_issues = True
        alerts = [self._alert(issue) for issue in issues]
        with self._history().changing() as rows:
            due = [it for it in alerts if it.heading(rows.get(it.issue_id), self._settings.alert_period_seconds)]
        for alert in due:
            if alert.resolved_ns or alert.issue_id not in self._alerts:
                self._alerts[alert.issue_id] = alert
        self._drop(list(self._alerts.values())[MAX_ALERTS:], "too many were waiting")

    def _note_earlier_issues(self) -> None:
        """A detector's issue has no record, so once for each store, the old verdicts say which are not new."""
        earlier = self._history().earlier_findings()
        self._history().note_earlier({cause.id for verdict in earlier for cause in own_causes(verdict)[0]})

    def _alert(self, issue: Issue) -> Alert:
        violating = [run for run in issue.runs if any(it.rule in issue.rules for it in run.verdict.violations)]
        run = (issue.regressions or violating or issue.runs)[-1]
        verdict, rules = run.verdict, issue.rules if violating else ()

        def shown(text: str | None, limit: int = 300, spared: Collection[str] = rules) -> str:
            return defused(one_line(self._redactor.text(text or ""), limit), spared=spared)

        link = verdict.trace_id and self._settings.trace_url and trace_link(self._settings.trace_url, verdict.trace_id)
        owner = " / ".join(filter(None, dict.fromkeys((verdict.service, verdict.agent))))
        details = {
            "Agent": shown(owner, 100),
            "Version": shown(verdict.version, 100),
            "Severity": issue.severity,
            "Run": shown(verdict.trajectory_id, 100),
            "What happened": shown(issue.diagnosis(run).explanation),
            "Fix": shown(issue.fix),
            "Trace": escaped(link or ""),
            "Note": "Ignoring an issue does not waive its rule. Change the policy." * (issue.state == "ignored"),
        }
        return Alert(
            issue_id=issue.id,
            title=shown(issue.title, 200),
            details="\n".join(f"{name}: {value}" for name, value in details.items() if value),
            is_open=issue.state == "open",
            is_violation=bool(violating),
            resolved_ns=issue.record.resolved_ns if issue.regressions else None,
        )

    def _send(self, alerts: Sequence[Alert]) -> None:
        """Post one message. Its issues are marked as told first, and unmarked if it fails."""
        try:
            if lines := self._claim(alerts):
                self._webhook.post(_message(lines))
                self._claimed = {}
                self._failures, self.sent = 0, self.sent + len(lines)
                self._sent_at.append(time.monotonic())
        except (WebhookError, sqlite3.Error) as error:
            self._cause = str(error)
            self._unclaim()
            if isinstance(error, WebhookError) and not error.is_transient:
                self._drop(alerts, self._cause)
                return
            self._log.count("an alert failed, and will be tried again", cause=self._cause)
            self._failures, self._failed_at = self._failures + 1, time.monotonic()
            self._not_before = retry_time(error.retry_after if isinstance(error, WebhookError) else None)
            return
        for alert in alerts:
            self._alerts.pop(alert.issue_id, None)

    def _claim(self, alerts: Sequence[Alert]) -> list[tuple[str, Alert]]:
        lines = []
        with self._history().changing() as rows:
            for alert in alerts:
                last = rows.get(alert.issue_id)
                if heading := alert.heading(last, self._settings.alert_period_seconds):
                    lines.append((f"{heading} {alert.issue_id}: {alert.title}", alert))
                    self._claimed[alert.issue_id] = last
                    rows.set(
                        alert.issue_id, LastAlert(time.time_ns(), alert.resolved_ns or (last and last.resolved_ns))
                    )
        return lines

    def _unclaim(self) -> None:
        claimed, self._claimed = self._claimed, {}
        if claimed:
            with suppress(sqlite3.Error), self._history().changing() as rows:
                for issue_id, last in claimed.items():
                    rows.set(issue_id, last)

    def _drop(self, alerts: Sequence[Alert], cause: str) -> None:
        """Give alerts up. Their issues are not marked as told, so the next run of each raises it again."""
        self._lose(_LOST, sum(self._alerts.pop(alert.issue_id, None) is not None for alert in alerts), cause)

    def _give_up_all(self) -> None:
        self._unclaim()
        self._drop(list(self._alerts.values()), self._cause)
        self._lose("a failed run was not checked for an alert", len(self._runs), "time ran out at shutdown")
        if self._opened:
            self._opened.close()


def _message(lines: Sequence[tuple[str, Alert]]) -> str:
    if len(lines) == 1:
        return f"{lines[0][0]}\n{lines[0][1].details}"
    urgent_first = sorted(lines, key=lambda line: (not line[1].resolved_ns, not line[1].is_violation))
    shown = [line for line, _ in urgent_first[:_MAX_LINES]]
    rest = [f"And {len(lines) - len(shown):,} more, which `trajeval issues list` shows."] * (len(lines) > len(shown))
    return "\n".join((f"{counted(len(lines), 'issue')} need attention.", *shown, *rest))
