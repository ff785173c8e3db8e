"""Joins the pure pipeline to the model, its limits and the store. Every entrance evaluates through this module."""

import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import replace
from typing import Self, TypeVar

from otel_trajeval import pipeline, revision
from otel_trajeval.errors import TrajevalError
from otel_trajeval.issues.accepted import AcceptedList
from otel_trajeval.issues.editor import record_regressions
from otel_trajeval.issues.snapshot import read_issues_of
from otel_trajeval.judge import Judgement, Model, broken_rules, with_accepted
from otel_trajeval.llm import JudgeClient, JudgeLimits
from otel_trajeval.model import Evaluation, JudgeRun, Trace, Trajectory, Verdict, Violation
from otel_trajeval.pipeline import PipelineConfig, PipelineConfigs, PreparedRun
from otel_trajeval.revision import Earlier
from otel_trajeval.serialize import Stages
from otel_trajeval.settings import Settings
from otel_trajeval.store import ConversationLog, Store
from otel_trajeval.util.json import fingerprint

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Makes choosing a chat log's id and saving under it one step, even for evaluators that share only a store.
_NAMING = threading.RLock()


class RunEvaluator:
    """Turns trajectories into stored verdicts. Threads may share it. A judge that fails is recorded, and never raises.

    Args:
        settings: The settings, with those of each service.
        stages: Which stages of the prompt are on. Only `trajeval bench` turns any off.
        model: The model behind `settings.judge`, if it is not a provider's.
        on_store_error: Takes a line about each failure to read or write the store.

    Raises:
        ConfigError: A setting, policy, rule profile or rubric is wrong.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        stages: Stages | None = None,
        model: Model | None = None,
        conversations: ConversationLog | None = None,
        on_store_error: Callable[[str], None] = logger.warning,
    ) -> None:
        self._configs = PipelineConfigs(settings, stages)
        self._settings = settings
        self._on_store_error = on_store_error
        self._concurrency = settings.judge_concurrency
        judged = [config for config in self._configs.all() if config.settings.uses_model]
        self._limits = JudgeLimits(settings) if judged else None
        self._clients = {
            config: JudgeClient(
                config.settings, self._limits, model if config.settings.judge == settings.judge else None
            )
            for config in judged
            if self._limits
        }
        has_policy = any(config.settings.policy for config in self._configs.all())
        self.conversations = conversations or (ConversationLog(settings) if has_policy else None)
        self._store = Store(settings) if settings.store else None
        self._accepted = self._store and AcceptedList(self._store.connection, settings)

    @property
    def fingerprint(self) -> str:
        """A name for all that can change a verdict. It shows whether another process loaded the same files."""
        return " ".join(config.fingerprints["evaluation"] for config in self._configs.all())

    def load_judges(self) -> None:
        """Import the judges' SDKs now, and not at the first call."""
        for client in self._clients.values():
            client.load()

    def evaluate(self, trajectory: Trajectory, earlier: Sequence[Verdict] = ()) -> Evaluation:
        """Evaluate one whole run. `earlier` holds the verdicts that it has in the store from which it was read."""
        return self.conclude(self._prepare_recorded(trajectory, earlier))

    def evaluate_each(
        self,
        items: Iterable[T],
        trajectory_of: Callable[[T], Trajectory],
        verdicts_of: Callable[[T], Sequence[Verdict]] = lambda _: (),
    ) -> Iterator[tuple[T, Evaluation]]:
        """Yield each item with its evaluation, in order, with several model calls under way at once."""
        prepared_runs = ((item, self._prepare_recorded(trajectory_of(item), verdicts_of(item))) for item in items)
        if not self._clients:
            yield from ((item, self.conclude(prepared)) for item, prepared in prepared_runs)
            return
        # Not imported for the processor: its fork hook deadlocks with that of a TracerProvider made before it.
        from concurrent.futures import ThreadPoolExecutor

        pending: deque[tuple[T, Future[Evaluation]]] = deque()
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            for item, prepared in prepared_runs:
                pending.append((item, pool.submit(copy_context().run, self.conclude, prepared)))
                while pending and (pending[0][1].done() or len(pending) > 4 * self._concurrency):
                    yield pending[0][0], pending[0][1].result()
                    pending.popleft()
        except Exception:
            # The runs before a bad input are being paid for, so their verdicts come before the error.
            yield from ((item, future.result()) for item, future in pending)
            raise
        else:
            yield from ((item, future.result()) for item, future in pending)
        finally:
            # Calls under way are paid for, so they are awaited and stored. The rest are not started.
            pool.shutdown(cancel_futures=True)

    def prepare(self, trajectory: Trajectory, earlier: Sequence[Verdict] = ()) -> PreparedRun:
        """Run the checks and build the prompt. This is the CPU-bound part, so another process may conclude it."""
        if self.conversations and trajectory.redactions is None:
            trajectory = self.conversations.join(trajectory)
        return revision.prepare_again(trajectory, self._configs.of(trajectory.service), earlier)

    def read_closed(self, trace: Trace) -> revision.ReadTrace:
        """Read the runs in a closed trace, which is as `live.joined` returns it."""
        return revision.read_closed(trace, self._configs.of(None).settings)

    def prepare_trace(self, read: revision.ReadTrace, earlier: Earlier | None = None) -> list[PreparedRun]:
        """Prepare each run in a closed trace that needs a verdict, whether a first one or a revision."""
        return revision.prepare_trace(read, earlier, self._configs, self.prepare)

    def conclude(self, prepared: PreparedRun, *, judge: bool = True) -> Evaluation:
        """Ask the model, decide and store. This is the part that waits. Without `judge`, the call is given up."""
        config = self._configs.of(prepared.trajectory.service)
        if stored := self._stored_under_either_name(prepared, config):
            return stored
        evaluation = Evaluation(prepared.trajectory, self._verdict(prepared, config, judge))
        with nullcontext() if prepared.trajectory.trace_id else _NAMING:
            evaluation = self._named_apart(evaluation)
            self._save(evaluation)
        return evaluation

    def close(self) -> None:
        for part in (self._store, self.conversations, self._limits):
            if part:
                part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare_recorded(self, trajectory: Trajectory, earlier: Sequence[Verdict] = ()) -> PreparedRun:
        """Prepare a run that was read from a file or a store, with the revision that makes readers take its verdict."""
        prepared = self.prepare(trajectory, earlier)
        number = max((verdict.revision for verdict in earlier), default=1)
        if self._store:
            try:
                number = max(number, self._store.revision_for(prepared.trajectory, run=prepared.fingerprints["run"]))
                if checked := self._checked_before(self._store, prepared, number):
                    prepared = self.prepare(trajectory, [checked])
            except (TrajevalError, sqlite3.Error, OSError) as error:
                self._on_store_error(f"the store could not be read: {error}")
        return replace(prepared, revision=number)

    def _checked_before(self, store: Store, prepared: PreparedRun, number: int) -> Verdict | None:
        """For a run that has no policy now, return the stored verdict whose policy findings must be carried forward.

        Readers take a run's newest verdict, so one that lacked those findings would erase them from every report.
        """
        run, prints = prepared.trajectory, prepared.fingerprints
        policy = self._configs.of(run.service).policy
        if policy.is_given or prints["policy"] != policy.fingerprint:
            return None
        # From its second revision on, a traced run replaces the verdicts under its id whatever their content.
        content = None if run.trace_id and number > 1 else prints["run"]
        held = sorted(store.verdicts_on(run.id, run=content), key=lambda verdict: verdict.revision)
        checked = [verdict for verdict in held if verdict.fingerprints.get("policy") not in (None, policy.fingerprint)]
        if not checked:
            return None
        last = checked[-1]
        if last.fingerprints.get("run") == prints["run"]:
            return last
        # A clean check of other content says nothing of this.
        return _moved_to(run, last) if last.violations or last.unchecked else None

    def _named_apart(self, evaluation: Evaluation) -> Evaluation:
        """Give a chat log an id of its own if its verdict would replace that of another run that looks the same.

        The suffix is made from what the verdict shows anyway, since a hash of a redacted value could be guessed.
        """
        run, verdict = evaluation.trajectory, evaluation.verdict
        if not self._store or run.trace_id:
            return evaluation
        try:
            held = self._store.verdicts_on(run.id, run=verdict.fingerprints["run"])
        except (TrajevalError, sqlite3.Error, OSError) as error:
            self._on_store_error(f"the store could not be read: {error}")
            return evaluation
        if not any(_are_of_different_runs(verdict, other) for other in held):
            return evaluation
        name = _name_apart(run, verdict.violations)
        return Evaluation(replace(run, id=name), replace(verdict, trajectory_id=name))

    def _save(self, evaluation: Evaluation) -> None:
        if self._store:
            try:
                self._store.save(evaluation)
                path, settings = self._settings.store, self._settings
                if path and evaluation.verdict.outcome == "fail" and self._store.has_decisions():
                    record_regressions(path, settings, read_issues_of(path, settings, [evaluation.trajectory.id]).runs)
            except (TrajevalError, sqlite3.Error, OSError) as error:
                self._on_store_error(f"the verdict on run {evaluation.trajectory.id} was not stored: {error}")

    def _verdict(self, prepared: PreparedRun, config: PipelineConfig, judge: bool) -> Verdict:
        if prepared.prompt is None:
            return pipeline.conclude(prepared, config, None, prepared.judge)
        if not judge:
            error = prepared.judge.error or "it was given up under load or at shutdown"
            return pipeline.conclude(prepared, config, None, replace(prepared.judge, status="given_up", error=error))
        accepted = self._accepted_for(prepared, config)
        judgement, run = self._ask(prepared, config, accepted)
        if judgement and (again := pipeline.second_look(prepared, judgement, config)):
            # If this call fails, what the first one found stands, and the run cannot pass.
            better, second_run = self._ask(again, config, accepted)
            judgement, run = better or judgement, run.followed_by(second_run)
        return pipeline.conclude(prepared, config, judgement, run)

    def _accepted_for(self, prepared: PreparedRun, config: PipelineConfig) -> tuple[str, ...]:
        """Return what the team accepts of this agent.

        A stored run whose reply is cached keeps the list that it was judged with, so a new reason never costs a call.
        """
        if not (self._store and self._accepted and prepared.prompt):
            return ()
        try:
            now = self._accepted.of(prepared.trajectory, prepared.fingerprints["run"])
            held = self._store.verdicts_on(prepared.trajectory.id, run=prepared.fingerprints["run"])
        except (TrajevalError, ValueError, sqlite3.Error, OSError) as error:
            self._on_store_error(f"the store could not be read: {error}")
            return ()
        for accepted in (now, *(verdict.accepted for verdict in reversed(held))) if held else ():
            if self._clients[config].has_cached(with_accepted(prepared.prompt, accepted)):
                return accepted
        return now

    def _ask(
        self, prepared: PreparedRun, config: PipelineConfig, accepted: tuple[str, ...]
    ) -> tuple[Judgement | None, JudgeRun]:
        """Make one call, which the client reserves under the cap, and read its reply."""
        assert prepared.prompt is not None
        prompt = with_accepted(prepared.prompt, accepted)

        def read(reply: str) -> Judgement:
            return replace(pipeline.read(reply, prepared, config), accepted=accepted)

        run_id = prepared.trajectory.trace_id or prepared.trajectory.id
        reply, run = self._clients[config].ask(prompt, check=read, run_id=run_id)
        run = replace(run, characters=prompt.characters, error=run.error and config.redactor.text(run.error))
        return None if reply is None else read(reply), run

    def _stored_under_either_name(self, prepared: PreparedRun, config: PipelineConfig) -> Evaluation | None:
        """Look for a stored verdict under the run's id, and then under the one that `_named_apart` would give it."""
        run, verdict = prepared.trajectory, self._stored(prepared, config)
        if not (verdict or run.trace_id):
            run = replace(run, id=_name_apart(run, prepared.compliance.violations))
            verdict = self._stored(replace(prepared, trajectory=run), config)
        return Evaluation(run, verdict) if verdict else None

    def _stored(self, prepared: PreparedRun, config: PipelineConfig) -> Verdict | None:
        """Return a model's stored verdict on the same run under the same settings, to save paying for it again."""
        if not (self._store and prepared.prompt and self._clients[config].is_cacheable):
            return None
        prints = {name: prepared.fingerprints[name] for name in ("run", "evaluation")}
        try:
            if verdict := self._store.find(prepared.trajectory.id, **prints):
                self._store.bring_forward(prepared.trajectory.id, **prints)
        except (TrajevalError, sqlite3.Error, OSError) as error:
            self._on_store_error(f"the store could not be read: {error}")
            return None
        if verdict is None or verdict.judge.status != "ok" or not _is_about(verdict, prepared):
            return None
        if verdict.revision < prepared.revision:
            verdict = replace(verdict, revision=prepared.revision)
            self._save(Evaluation(prepared.trajectory, verdict))
        unspent = replace(verdict.judge, cached=True, calls=0, input_tokens=0, output_tokens=0, cost_usd=0.0)
        return replace(verdict, judge=unspent, revision=prepared.revision)


def _is_about(verdict: Verdict, prepared: PreparedRun) -> bool:
    """Return whether the checks agree with the verdict's.

    Two runs can look alike and be checked differently, if one has a redacted value, a late approval or a late root.
    """
    compliance = prepared.compliance
    return (
        set(verdict.violations) == set(compliance.violations)
        and set(verdict.unchecked) == set(compliance.unchecked)
        and verdict.case_id == prepared.trajectory.case_id
        and verdict.coverage == prepared.trajectory.coverage
        and verdict.fingerprints.get("policy") == prepared.fingerprints["policy"]
    )


def _name_apart(run: Trajectory, violations: Sequence[Violation]) -> str:
    return f"{run.id}-{fingerprint([run.case_id, sorted({each.rule for each in violations})])[:8]}"


def _are_of_different_runs(one: Verdict, other: Verdict) -> bool:
    """Return whether two verdicts on the same redacted content are on different cases or different hidden values."""
    if one.case_id and other.case_id and one.case_id != other.case_id:
        return True
    differing = (broken_rules(one) ^ broken_rules(other)) - {each.rule for each in (*one.unchecked, *other.unchecked)}
    return bool(differing and one.redactions) and one.fingerprints["policy"] == other.fingerprints.get("policy")


def _moved_to(run: Trajectory, verdict: Verdict) -> Verdict:
    """Return a verdict on an earlier state of a run, with its findings at the ids that their steps have now."""
    now: dict[object, int] = {(step.span_id, step.type, step.name): step.step_id for step in run.steps}
    moved = {old.step_id: now.get((old.span_id, old.step_type, old.step_name)) for old in verdict.failure_steps}
    violations = tuple(
        replace(found, step_ids=tuple(filter(None, map(moved.get, found.step_ids[:1]))), event_ids=())
        for found in verdict.violations
    )
    unchecked = tuple(replace(entry, step_ids=()) for entry in verdict.unchecked)
    return replace(verdict, violations=violations, unchecked=unchecked, tool_errors=())
