"""Counts what a file held, for the message about one that gave no run."""

from collections import Counter
from dataclasses import dataclass, field

from otel_trajeval.ingest.files.items import Flaw, Telemetry
from otel_trajeval.ingest.files.paths import InputFile
from otel_trajeval.text.safe import one_line

_SPAN_NAMES_KEPT = 1000


@dataclass(slots=True)
class Tally:
    source: InputFile
    runs: int = 0
    spans: int = 0
    logs: int = 0
    from_console: bool = False
    span_names: Counter[str] = field(default_factory=Counter)
    trace_ids: dict[str, None] = field(default_factory=dict)
    first_flaws: dict[str, Flaw] = field(default_factory=dict)
    flaws: Counter[str] = field(default_factory=Counter)

    def add_telemetry(self, telemetry: Telemetry) -> None:
        self.spans += len(telemetry.spans)
        self.logs += len(telemetry.logs)
        self.from_console |= telemetry.from_console
        self.trace_ids.update((span.trace_id, None) for span in telemetry.spans)
        self.trace_ids.update((log.trace_id, None) for log in telemetry.logs)
        if len(self.span_names) < _SPAN_NAMES_KEPT:
            self.span_names.update(span.name for span in telemetry.spans)

    def add_flaw(self, flaw: Flaw) -> None:
        self.first_flaws.setdefault(flaw.kind, flaw)
        self.flaws[flaw.kind] += 1

    @property
    def holds_data(self) -> bool:
        return bool(self.runs or self.spans or self.logs)


def what_it_held(tally: Tally) -> tuple[str, str]:
    if not tally.spans:
        return f"holds {_counted(tally.logs, 'log record')} and no spans", "Give the file with their spans as well"
    names = ", ".join(one_line(name, 40) for name, _ in tally.span_names.most_common(3))
    held = f"{_counted(tally.spans, 'span')} in {_counted(len(tally.trace_ids), 'trace')} ({names})"
    return f"holds no agent steps that make a run, only {held}", "Check that the agent's framework is instrumented"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
