"""MLflow 3's tracking server: an experiment's traces, with verdicts as assessments."""

import time
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from otel_trajeval.backends.base import Backend, ListedTrace, Rating
from otel_trajeval.backends.http import NotFound, iso_time, next_page
from otel_trajeval.backends.scores import PREFIX, Score, WriteBack
from otel_trajeval.ingest.values import text_of
from otel_trajeval.model import Span
from otel_trajeval.sources.formats.base import time_of
from otel_trajeval.sources.formats.mlflow import hex_trace_id, mlflow_spans
from otel_trajeval.util.iterables import batched
from otel_trajeval.util.json import digest, dumps

_TRACES = "/api/3.0/mlflow/traces"
_EXPERIMENTS = "/api/2.0/mlflow/experiments"
PAGE_SIZE = 100

_Json = dict[str, Any]


class Mlflow(Backend):
    """One experiment, given by its name or its id."""

    title = "MLflow"
    project_noun = "experiment"
    key_variables = "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
    address_variables = ("MLFLOW_TRACKING_URI",)

    @staticmethod
    def headers(environment: Mapping[str, str]) -> dict[str, str]:
        """Prefer a password to a token, as MLflow's own client does."""
        user, password, token = (environment.get(f"MLFLOW_TRACKING_{key}") for key in ("USERNAME", "PASSWORD", "TOKEN"))
        headers = {"X-MLFLOW-WORKSPACE": name} if (name := environment.get("MLFLOW_WORKSPACE")) else {}
        if user and password:
            headers["Authorization"] = f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"
        elif token:
            headers["Authorization"] = f"Bearer {token.strip()}"
        return headers

    def projects(self) -> Iterable[str]:
        pages = self._pages(f"{_EXPERIMENTS}/search", {"max_results": 1000}, "experiments")
        return [experiment["name"] for page in pages for experiment in page]

    def trace_id(self, own_id: str) -> str:
        return hex_trace_id(own_id)

    def search(self, since_ns: int | None, until_ns: int | None) -> Iterator[Sequence[ListedTrace]]:
        bounds = ((">=", since_ns), ("<=", until_ns))
        wanted = " AND ".join(f"timestamp_ms {sign} {bound // 10**6}" for sign, bound in bounds if bound is not None)
        for page in self._search(wanted):
            yield list(map(_listed, page))

    def fetch(self, trace_ids: Sequence[str]) -> Iterable[Span]:
        """Ask as MLflow's UI does.

        Its batch endpoint rewrites the JSON in a span, drops a trace that lacks some spans, and fails on one whose
        spans are in the artifact store.
        """
        for trace_id, info in self._infos(trace_ids).items():
            # A trace that has only just begun has no spans yet.
            with suppress(NotFound):
                data = self.api.get("/ajax-api/2.0/mlflow/get-trace-artifact", {"request_id": info["trace_id"]})
                spans = mlflow_spans({"info": info, "data": {"spans": data.get("spans") or ()}})
                yield from (replace(span, trace_id=trace_id) for span in spans)

    def ratings(self, traces: Mapping[str, Sequence[Span]]) -> Iterable[Rating]:
        for trace_id, info in self._infos(traces).items():
            for found in info.get("assessments", ()):
                # An assessment that was overridden is no longer valid.
                if _is_by_person(found) and "feedback" in found and found.get("valid", True):
                    value = found["feedback"].get("value")
                    yield Rating(
                        trace_id,
                        found["assessment_name"],
                        text_of(value) if isinstance(value, dict | list) else value,
                        found.get("rationale", ""),
                        found.get("span_id") or None,
                        time_of(found.get("last_update_time")),
                    )

    def write(self, verdicts: Sequence[WriteBack]) -> int:
        infos, kept = self._infos({trace_id for verdict in verdicts for trace_id in verdict.trace_ids}), 0
        for verdict in verdicts:
            if missing := [trace_id for trace_id in verdict.trace_ids if trace_id not in infos]:
                raise NotFound(f"MLflow has no trace {missing[0]} in the experiment {self.address.project}.")
            held = (each for each in infos[verdict.trace_id].get("assessments", ()) if _is_of_run(each, verdict))
            # One that a person overrode is never replaced, and so may be of an earlier verdict than the rest.
            if any(verdict.gives_way_to(each["metadata"]) for each in held if each.get("valid", True)):
                kept += 1
                continue
            for trace_id in verdict.trace_ids:
                scores = [score for score in verdict.scores if score.trace_id == trace_id]
                self._replace(infos[trace_id], verdict, scores)
        return kept

    def _replace(self, info: _Json, verdict: WriteBack, scores: Sequence[Score]) -> None:
        """Make a run's assessments on one trace equal to `scores`, and leave alone those that already are."""
        path = f"{_TRACES}/{info['trace_id']}/assessments"
        wanted = {verdict.id_of(score): _assessment(verdict, score) for score in scores}
        held = info.setdefault("assessments", [])
        for old in [found for found in held if _is_of_run(found, verdict)]:
            new = wanted.get(old["assessment_id"])
            is_same = new and all((old.get(key) or None) == (value or None) for key, value in new.items())
            # One that a person overrode stays, since a new one would stand beside theirs as valid.
            if is_same or not old.get("valid", True):
                wanted.pop(old["assessment_id"], None)
                continue
            self.api.request("DELETE", f"{path}/{old['assessment_id']}")
            held.remove(old)
        now = iso_time(time.time_ns())
        for key, new in wanted.items():
            # MLflow refuses an id that it has, so neither a retry nor a second writer can add a copy.
            own = {"assessment_id": key, "create_time": now, "last_update_time": now, "trace_id": info["trace_id"]}
            held.append(self.api.post(path, {"assessment": new | own})["assessment"])

    @cached_property
    def _experiment_id(self) -> str:
        name = self.address.project
        try:
            found = self.api.get(f"{_EXPERIMENTS}/get-by-name", {"experiment_name": name})
        except NotFound:
            if not name.isdecimal():
                raise
            found = self.api.get(f"{_EXPERIMENTS}/get", {"experiment_id": name})
        return str(found["experiment"]["experiment_id"])

    def _infos(self, trace_ids: Iterable[str]) -> dict[str, _Json]:
        """Return all but the spans of those traces that are in the experiment. MLflow 2 gave its ids no prefix."""
        infos: dict[str, _Json] = {}
        for some in batched(filter(str.isalnum, trace_ids), PAGE_SIZE):
            listed = ", ".join(f"'{prefix}{trace_id}'" for trace_id in some for prefix in ("tr-", ""))
            for page in self._search(f"request_id IN ({listed})"):
                infos |= {hex_trace_id(info["trace_id"]): info for info in page}
        return infos

    def _search(self, wanted: str) -> Iterator[list[_Json]]:
        """Go oldest first: a page token is an offset, which new traces would shift if they came first."""
        location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": self._experiment_id}}
        query = {"locations": [location], "filter": wanted, "order_by": ["timestamp_ms ASC"], "max_results": PAGE_SIZE}
        return self._pages(f"{_TRACES}/search", query, "traces")

    def _pages(self, path: str, query: _Json, key: str) -> Iterator[list[_Json]]:
        while True:
            answer = self.api.post(path, query)
            yield answer.get(key, [])
            if not answer.get("next_page_token"):
                return
            query = next_page(query, "page_token", answer["next_page_token"])


def _assessment(verdict: WriteBack, score: Score) -> _Json:
    return {
        "assessment_name": score.name,
        "span_id": score.span_id,
        "source": {"source_type": "LLM_JUDGE" if verdict.by_model else "CODE", "source_id": "trajeval"},
        "feedback": {"value": score.label or score.value},
        "rationale": score.explanation,
        "metadata": dict(verdict.metadata),
    }


def _listed(info: _Json) -> ListedTrace:
    trace_id = hex_trace_id(info["trace_id"])
    if (is_running := info.get("state") == "IN_PROGRESS") or "execution_duration" not in info:
        return ListedTrace(trace_id, is_running=is_running)
    # MLflow rounds both the start and the duration down to a millisecond.
    seconds = float(info["execution_duration"].removesuffix("s")) + 0.002
    stamp = digest(dumps([seconds, info.get("trace_metadata")], sort_keys=True))
    return ListedTrace(trace_id, stamp, end_ns=time_of(info["request_time"]) + int(seconds * 1e9))


def _is_by_person(assessment: _Json) -> bool:
    return bool(assessment.get("source", {}).get("source_type") == "HUMAN")


def _is_of_run(assessment: _Json, verdict: WriteBack) -> bool:
    """Whether we wrote it about this run. A person who overrides a verdict writes under the same name."""
    is_ours = assessment["assessment_name"].startswith(PREFIX) and not _is_by_person(assessment)
    return bool(is_ours and assessment.get("metadata", {}).get("run") == verdict.metadata["run"])
