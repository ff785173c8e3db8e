"""Phoenix's REST API. A verdict becomes annotations on the trace, and on each blamed span."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from otel_trajeval.backends.base import Backend, ListedTrace, Rating
from otel_trajeval.backends.http import iso_time, next_page
from otel_trajeval.backends.scores import PREFIX, Score, WriteBack
from otel_trajeval.model import Span
from otel_trajeval.sources.formats.base import time_of
from otel_trajeval.sources.formats.phoenix import phoenix_spans
from otel_trajeval.util.iterables import batched

Record = Mapping[str, Any]

# The ids go in the query, and many proxies refuse a request line of over 8 KB.
_QUERY_CHARACTERS = 6000


class Phoenix(Backend):
    """A project in Arize Phoenix."""

    title = "Phoenix"
    key_variables = "PHOENIX_API_KEY or PHOENIX_CLIENT_HEADERS"
    address_variables = ("PHOENIX_ENDPOINT", "PHOENIX_COLLECTOR_ENDPOINT", "PHOENIX_BASE_URL")

    @staticmethod
    def headers(environment: Mapping[str, str]) -> dict[str, str]:
        key = environment.get("PHOENIX_API_KEY", "").strip()
        pairs = (pair.partition("=") for pair in environment.get("PHOENIX_CLIENT_HEADERS", "").split(","))
        given = {unquote(name).strip().lower(): unquote(value).strip() for name, equals, value in pairs if equals}
        return ({"authorization": f"Bearer {key}"} if key else {}) | given

    def projects(self) -> Iterator[str]:
        return (project["name"] for page in self._pages("/v1/projects", {"limit": 100}) for project in page)

    def search(self, since_ns: int | None, until_ns: int | None) -> Iterator[list[ListedTrace]]:
        bounds = {"start_time": since_ns, "end_time": until_ns}
        query = {name: iso_time(time_ns) for name, time_ns in bounds.items() if time_ns is not None}
        for page in self._pages(self._path("traces"), {**query, "order": "asc", "limit": 100}):
            yield [_listed(trace) for trace in page]

    def fetch(self, trace_ids: Sequence[str]) -> Iterator[Span]:
        # The newest span comes first, so a root is never read without the spans that arrived before it.
        records = list(self._having("spans", "trace_id", trace_ids))
        return (span for record in reversed(records) for span in phoenix_spans(record))

    def ratings(self, traces: Mapping[str, Sequence[Span]]) -> Iterator[Rating]:
        trace_of = {span.span_id: span.trace_id for spans in traces.values() for span in spans}
        on_traces = self._having("trace_annotations", "trace_ids", traces)
        for found in (*on_traces, *self._having("span_annotations", "span_ids", trace_of)):
            if found["annotator_kind"] == "HUMAN":
                result, span_id = found.get("result") or {}, found.get("span_id")
                yield Rating(
                    trace_id=trace_of[span_id] if span_id else found["trace_id"],
                    name=found["name"],
                    value=result.get("label") or result.get("score"),
                    comment=result.get("explanation") or "",
                    span_id=span_id,
                    time_ns=time_of(found.get("updated_at")),
                )

    def write(self, verdicts: Sequence[WriteBack]) -> int:
        on_traces = self._held("trace_annotations", verdicts)
        earlier = {each["identifier"]: each.get("metadata") or {} for each in on_traces}
        newer = [verdict for verdict in verdicts if not verdict.gives_way_to(earlier.get(verdict.key, {}))]
        keys = {verdict.key for verdict in newer}
        wanted = [_annotation(verdict, score) for verdict in newer for score in verdict.scores]
        on_traces = [each for each in on_traces if each["identifier"] in keys]
        self._replace("trace_annotations", on_traces, [each for each in wanted if "trace_id" in each])
        on_spans = self._held("span_annotations", newer)
        self._replace("span_annotations", on_spans, [each for each in wanted if "span_id" in each])
        return len(verdicts) - len(newer)

    def _held(self, route: str, verdicts: Sequence[WriteBack]) -> list[Record]:
        """Return the annotations that we wrote about these runs."""
        found = self._having(route, "identifier", (verdict.key for verdict in verdicts))
        return [each for each in found if each["name"].startswith(PREFIX) and each["annotator_kind"] != "HUMAN"]

    def _replace(self, route: str, old: Sequence[Record], new: Sequence[Record]) -> None:
        """Put the new annotations in place of the old. What is there already is not sent."""
        held, wanted = ({_place(each): each for each in annotations} for annotations in (old, new))
        outdated: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for place in held.keys() - wanted.keys():
            outdated[place[:2]].append(time_of(held[place]["created_at"]))
        # Phoenix deletes by a filter that cannot name a span, so the others that it matches are written again.
        for (name, identifier), times in outdated.items():
            created = {"start_time": iso_time(min(times) - 10**9), "end_time": iso_time(max(times) + 10**9)}
            self.api.request("DELETE", self._path(route), {"name": name, "identifier": identifier, **created})
        changed = [
            each
            for place, each in wanted.items()
            if place[:2] in outdated or any(held.get(place, {}).get(key) != value for key, value in each.items())
        ]
        if changed:
            # Without `sync`, Phoenix accepts an annotation on a span that it lacks, and may then drop it.
            self.api.post(f"/v1/{route}", {"data": changed}, {"sync": "true"})

    def _having(self, route: str, field: str, values: Iterable[str]) -> Iterator[Record]:
        """Yield the project's records in which a field has one of the values."""
        listed = list(values)
        size = _QUERY_CHARACTERS // (len(field) + 2 + max(map(len, listed), default=0))
        for some in batched(listed, size):
            for page in self._pages(self._path(route), {field: some, "limit": 1000}):
                yield from page

    def _pages(self, path: str, query: Record) -> Iterator[list[Record]]:
        while True:
            answer = self.api.get(path, query)
            yield answer["data"]
            if not (cursor := answer.get("next_cursor")):
                return
            query = next_page(query, "cursor", cursor)

    def _path(self, route: str) -> str:
        return f"/v1/projects/{quote(self._project, safe='')}/{route}"

    @cached_property
    def _project(self) -> str:
        """The project's name, or its id if the name has a slash, which Phoenix would take for the end of it."""
        name = self.address.project
        if "/" not in name:
            return name
        projects = (project for page in self._pages("/v1/projects", {"limit": 100}) for project in page)
        return next((project["id"] for project in projects if project["name"] == name), name)


def _listed(trace: Record) -> ListedTrace:
    stamp = f"{trace['start_time']} {trace['end_time']} {trace.get('token_count_total')}"
    return ListedTrace(trace["trace_id"], stamp, end_ns=time_of(trace["end_time"]))


def _annotation(verdict: WriteBack, score: Score) -> Record:
    return {
        **({"span_id": score.span_id} if score.span_id else {"trace_id": score.trace_id}),
        "name": score.name,
        "identifier": verdict.key,
        "annotator_kind": "LLM" if verdict.by_model else "CODE",
        "result": {"label": score.label, "score": score.value, "explanation": score.explanation or None},
        "metadata": dict(verdict.metadata),
    }


def _place(annotation: Record) -> tuple[str, ...]:
    """Return what Phoenix tells annotations apart by."""
    return annotation["name"], annotation["identifier"], annotation.get("span_id") or annotation["trace_id"]
