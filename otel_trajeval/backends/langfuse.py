"""Langfuse Cloud and Langfuse 4: a project's observations, with verdicts as scores.

Its free plan allows 30 requests a minute, so each request is about many traces.
"""

import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from otel_trajeval.backends.address import BackendAddress
from otel_trajeval.backends.base import Backend, ListedTrace, Rating
from otel_trajeval.backends.http import ApiClient, BackendError, NotFound, iso_time, next_page
from otel_trajeval.backends.scores import Score, WriteBack
from otel_trajeval.model import Span
from otel_trajeval.model.span import PARENT_IS_REMOTE
from otel_trajeval.settings import Settings
from otel_trajeval.sources.formats.base import time_of
from otel_trajeval.sources.formats.exports import hex_id
from otel_trajeval.sources.formats.langfuse import observation_span
from otel_trajeval.util.iterables import batched
from otel_trajeval.util.json import digest, dumps

_API = "/api/public"
_NAMES_IN_A_URL = 50
_METADATA_CHARS = 200
"""A metadata value is cut to this length, unless the request names its key."""
_IDS_REMEMBERED = 100_000
# An application sends its users' feedback through the same API as its own evaluators, so only the name tells.
_USER_FEEDBACK = re.compile(r"feedback|thumb|(?<![a-z])(user.?(rating|score|vote)|human|(dis)?liked?|csat)(?![a-z])")
_AUTOMATIC = re.compile(r"(?<![a-z])(llm|ai|model|auto|judge|eval)(?![a-z])")

_Json = dict[str, Any]


class Langfuse(Backend):
    """The project that the keys belong to."""

    title = "Langfuse"
    project_noun = ""
    lists_oldest_first = False
    key_variables = "LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY"
    address_variables = ("LANGFUSE_BASE_URL", "LANGFUSE_HOST")

    def __init__(self, address: BackendAddress, api: ApiClient, settings: Settings) -> None:
        super().__init__(address, api, settings)
        self._own_ids: dict[str, str] = {}
        """The latest trace ids that are not OpenTelemetry's, by the hex that stands for each."""
        self._takes_lists = True

    @staticmethod
    def headers(environment: Mapping[str, str]) -> dict[str, str]:
        public, secret = (environment.get(f"LANGFUSE_{name}_KEY", "").strip() for name in ("PUBLIC", "SECRET"))
        pair = b64encode(f"{public}:{secret}".encode()).decode()
        return {"Authorization": f"Basic {pair}"} if public and secret else {}

    def projects(self) -> Iterable[str]:
        return ()

    def trace_id(self, own_id: str) -> str:
        """Hash an id that is not OpenTelemetry's, and remember it, since Langfuse knows the trace by no other."""
        if (trace_id := hex_id(own_id, 16)) != own_id:
            self._own_ids.pop(trace_id, None)
            self._own_ids[trace_id] = own_id
            if len(self._own_ids) > _IDS_REMEMBERED:
                del self._own_ids[next(iter(self._own_ids))]
        return trace_id

    def search(self, since_ns: int | None, until_ns: int | None) -> Iterator[Sequence[ListedTrace]]:
        """List every observation, and not only the roots: a run that crashed has none."""
        bounds = {"fromStartTime": since_ns, "toStartTime": until_ns}
        query = {name: iso_time(bound) for name, bound in bounds.items() if bound is not None}
        for page in self._observation_pages(query | {"fields": "core"}):
            ends: defaultdict[str, list[str]] = defaultdict(list)
            for found in filter(lambda found: found.get("traceId"), page):
                ends[self.trace_id(found["traceId"])].append(found.get("endTime") or "")
            listed = (ListedTrace(trace_id, digest(ascii(times))) for trace_id, times in ends.items())
            yield from batched(listed, _NAMES_IN_A_URL)

    def fetch(self, trace_ids: Sequence[str]) -> Iterable[Span]:
        observations = self._observations(trace_ids, "core,basic,io,metadata,model,usage")
        cut = {key for found in observations.values() for key in _cut_keys(found)}
        for keys in batched(sorted(cut), _NAMES_IN_A_URL):
            for place, whole in self._observations(trace_ids, "core,metadata", expandMetadata=",".join(keys)).items():
                metadata = observations.get(place, {}).get("metadata") or {}
                metadata |= {key: value for key, value in (whole.get("metadata") or {}).items() if key in keys}
        for found in observations.values():
            span = observation_span(found)
            # The SDK marks where the application's own work begins, under a caller that Langfuse may not have.
            yield replace(span, flags=PARENT_IS_REMOTE) if span.parent_id and found.get("isRootObservation") else span

    def ratings(self, traces: Mapping[str, Sequence[Span]]) -> Iterable[Rating]:
        for score in filter(_is_by_person, self._scores(traces)):
            subject = score["subject"]
            on_span = subject["kind"] == "observation"
            yield Rating(
                hex_id(subject["traceId" if on_span else "id"], 16),
                score["name"],
                score["value"],
                score.get("comment") or "",
                hex_id(subject["id"], 8) if on_span else None,
                time_of(score.get("updatedAt")),
            )

    def write(self, verdicts: Sequence[WriteBack]) -> int:
        trace_ids = {trace_id for verdict in verdicts for trace_id in verdict.trace_ids}
        targets: dict[tuple[str, str | None], _Json] = {}
        for place, found in self._observations(trace_ids, "core,basic").items():
            # The newest come first. The SDK may leave out the root, so the oldest stands for the trace.
            targets[place] = targets[place[0], None] = found
        wanted: dict[str, _Json] = {}
        missing = None
        held = [score for score in self._scores(trace_ids) if score["id"].startswith("trajeval-")]
        for old in held:
            # A text that looks like a number may come back as one.
            old["metadata"] = {key: str(value) for key, value in (old.get("metadata") or {}).items()}
        earlier = {old["metadata"].get("run"): old["metadata"] for old in held}
        newer = [each for each in verdicts if not each.gives_way_to(earlier.get(each.metadata["run"], {}))]
        for verdict in {verdict.run_id: verdict for verdict in newer}.values():
            for score in verdict.scores:
                if target := targets.get((score.trace_id, score.span_id)):
                    wanted[verdict.id_of(score)] = _score(verdict, score, target)
                else:
                    missing = score.trace_id
        runs = {verdict.metadata["run"] for verdict in newer}
        stale = []
        for old in held:
            if new := wanted.get(old["id"]):
                # Only a score with the same id and the same time replaces another.
                new["timestamp"] = old["timestamp"]
                if all((old.get(key) or "") == (new[key] or "") for key in ("value", "comment", "metadata")):
                    del wanted[old["id"]]
            elif old["metadata"].get("run") in runs:
                stale.append(old["id"])
        for scores in batched(wanted.values(), 100):
            self._create(scores)
        for score_id in stale:
            self.api.request("DELETE", f"{_API}/scores/{quote(score_id, safe='')}")
        if missing:
            raise NotFound(f"Langfuse does not have all of the trace {missing}.")
        return len(verdicts) - len(newer)

    def _create(self, scores: list[_Json]) -> None:
        """Send scores as a list. Earlier releases of Langfuse 4 refuse that, and take one in each request."""
        if self._takes_lists:
            try:
                answer = self.api.post(f"{_API}/scores", scores)
            except BackendError as error:
                if error.status != 400:
                    raise
            else:
                if rejected := (answer or {}).get("rejected"):
                    raise BackendError(f"Langfuse rejected {rejected} of {len(scores)} scores.", 207)
                return
        for score in scores:
            self.api.post(f"{_API}/scores", score)
        self._takes_lists = False

    def _own_names(self, trace_ids: Iterable[str]) -> Iterator[list[str]]:
        return batched((self._own_ids.get(trace_id, trace_id) for trace_id in trace_ids), _NAMES_IN_A_URL)

    def _observations(self, trace_ids: Iterable[str], fields: str, **query: str) -> dict[tuple[str, str], _Json]:
        """Return the observations of these traces, by the ids that their spans have."""
        observations: dict[tuple[str, str], _Json] = {}
        for names in self._own_names(trace_ids):
            any_of = [{"type": "stringOptions", "column": "traceId", "operator": "any of", "value": names}]
            wanted = {"traceId": names[0]} if len(names) == 1 else {"filter": dumps(any_of)}
            for page in self._observation_pages(wanted | query | {"fields": fields}):
                ours = (found for found in page if found.get("traceId") in names)
                observations |= {(hex_id(found["traceId"], 16), hex_id(found["id"], 8)): found for found in ours}
        return observations

    def _observation_pages(self, query: Mapping[str, str]) -> Iterator[list[_Json]]:
        try:
            yield from self._pages(f"{_API}/v2/observations", {**query, "limit": 1000})
        except NotFound as error:
            cure = "The address ends with the host, and a self-hosted Langfuse must be version 4 or later."
            raise BackendError(f"{error} {cure}", 404) from None

    def _scores(self, trace_ids: Iterable[str]) -> Iterator[_Json]:
        for names in self._own_names(trace_ids):
            query = {"traceId": ",".join(names), "fields": "details,subject", "limit": 100}
            for page in self._pages(f"{_API}/v3/scores", query):
                yield from page

    def _pages(self, path: str, query: _Json) -> Iterator[list[_Json]]:
        """Follow the cursor. A page may be empty and yet not the last."""
        while True:
            answer = self.api.get(path, query)
            yield answer["data"]
            if not (cursor := answer["meta"].get("cursor")):
                return
            query = next_page(query, "cursor", cursor)


def _score(verdict: WriteBack, score: Score, observation: _Json) -> _Json:
    """State a score with its observation's time and environment, so that the same filters find both."""
    environment = observation.get("environment") or "default"
    return {
        "id": verdict.id_of(score),
        "traceId": observation["traceId"],
        **({"observationId": observation["id"]} if score.span_id else {}),
        "name": score.name,
        "dataType": "CATEGORICAL" if score.label else "NUMERIC",
        "value": score.label or score.value,
        "comment": score.explanation,
        "metadata": dict(verdict.metadata),
        # Langfuse keeps these names for its own runs, and refuses them here.
        "environment": "default" if environment.startswith("langfuse") else environment,
        "timestamp": observation["startTime"],
    }


def _cut_keys(observation: _Json) -> Iterator[str]:
    metadata = observation.get("metadata") or {}
    return (key for key, value in metadata.items() if isinstance(value, str) and len(value) >= _METADATA_CHARS)


def _is_by_person(score: _Json) -> bool:
    name = score["name"].lower()
    is_feedback = score["source"] == "API" and _USER_FEEDBACK.search(name) and not _AUTOMATIC.search(name)
    return score["dataType"] != "CORRECTION" and bool(score["source"] == "ANNOTATION" or is_feedback)
