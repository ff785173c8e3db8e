"""`trajeval inspect`: shows runs as they were read, or the prompt that a judge would get."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import Problems, complain, show, write, write_json
from otel_trajeval.util.text import printable

if TYPE_CHECKING:
    from otel_trajeval.issues.accepted import AcceptedList
    from otel_trajeval.model import Trajectory, Verdict
    from otel_trajeval.pipeline import PipelineConfig
    from otel_trajeval.settings import Settings
    from otel_trajeval.sources import LoadedRun
    from otel_trajeval.store.labels import Label
    from otel_trajeval.store.queries import RunKey


def inspect(
    context: Context,
    paths: options.Paths,
    since: options.Since = None,
    until: options.Until = None,
    traces: options.Traces = None,
    output: options.Format = options.TextOrJson.text,
    prompt: Annotated[bool, Option("--prompt", help="Show the judge's exact prompt and worst-case cost.")] = False,
    budget: options.Budget = None,
    judge: options.Judge = None,
    policy: options.Policy = None,
    rules: options.Rules = None,
    rubric: options.Rubric = None,
    group_by: options.GroupBy = None,
    store: Annotated[
        Path | None, Option(metavar="DIR", help="With --prompt, include this store's notes on false alarms.")
    ] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Show each run as it was read.

    A stored run comes with its verdict, and with its label if a person gave one. No model is called.
    """
    from otel_trajeval.pipeline import PipelineConfigs
    from otel_trajeval.reports import OFFLINE_NOTE
    from otel_trajeval.store.selection import is_offline

    settings = options.settings_from(context.params)
    configs = PipelineConfigs(settings)
    problems = Problems()
    as_json, offline = output is options.TextOrJson.json, False
    if prompt:
        show_run = partial(_show_prompt, _accepted_list(paths, settings))
    else:
        show_run = partial(_show_trajectory, cache(partial(_labels_in, settings)))
    for run in options.load_runs(paths, settings, problems, options.run_filter_from(context.params)):
        show_run(run, configs.of(run.trajectory.service), as_json)
        offline |= bool((verdict := _latest_verdict(run)) and is_offline(verdict))
    if offline and not (prompt or as_json):
        show(OFFLINE_NOTE)
    problems.exit_if_any()


def _latest_verdict(run: "LoadedRun") -> "Verdict | None":
    return max(reversed(run.verdicts), key=attrgetter("revision"), default=None)


def _labels_in(settings: "Settings", store: Path) -> "dict[RunKey, Label]":
    """Return the store's labels, each on its run's latest revision."""
    from otel_trajeval.store.queries import stored_entries
    from otel_trajeval.store.run_labels import stored_labels
    from otel_trajeval.store.selection import Filter, select

    return stored_labels(select(stored_entries(store, settings, labelled=True), Filter()), [store], settings)


def _show_trajectory(
    labels_in: "Callable[[Path], dict[RunKey, Label]]", run: "LoadedRun", config: "PipelineConfig", as_json: bool
) -> None:
    from otel_trajeval.reports import render_timeline
    from otel_trajeval.signals import mark

    marked = mark(run.trajectory, config.profile, config.policy.effect_of)
    verdict, label = _latest_verdict(run), None
    if verdict and run.path:
        label = labels_in(run.path).get((verdict.trajectory_id, verdict.fingerprints.get("run")))
    if as_json:
        write_json(_document(marked) | ({"verdict": verdict} if verdict else {}) | ({"label": label} if label else {}))
    elif verdict:
        show(render_timeline(run.trajectory, verdict, label), "")
    else:
        show(render_timeline(marked), "")


def _accepted_list(paths: list[str], settings: "Settings") -> "AcceptedList | None":
    """Return what the team accepts, from the store in the settings, or else from one that is being inspected."""
    from otel_trajeval.issues.accepted import AcceptedList
    from otel_trajeval.store.verdicts import is_store, opened

    store = next(filter(is_store, [settings.store] if settings.store else map(Path, paths)), None)
    return AcceptedList(partial(opened, store), settings) if store else None


def _show_prompt(accepted: "AcceptedList | None", run: "LoadedRun", config: "PipelineConfig", as_json: bool) -> None:
    from otel_trajeval import pipeline, revision
    from otel_trajeval.judge import with_accepted
    from otel_trajeval.llm import judge_cost

    settings = config.settings
    prepared = revision.prepare_again(run.trajectory, config, run.verdicts)
    prepared = prepared if prepared.prompt else pipeline.with_prompt(prepared, config)
    if accepted and prepared.prompt:
        lines = accepted.of(prepared.trajectory, prepared.fingerprints["run"])
        prepared = replace(prepared, prompt=with_accepted(prepared.prompt, lines))
    assert prepared.prompt and prepared.serialized
    worst = prepared.prompt.worst_case(settings.judge_max_tokens)
    cost = judge_cost(settings, worst) if settings.uses_model else None
    if as_json:
        worst_case = {"input_tokens": worst.input_tokens, "output_tokens": worst.output_tokens, "cost_usd": cost}
        shown = {"serialized": prepared.serialized.text, "prompt": prepared.prompt, "worst_case": worst_case}
        write_json(_document(prepared.trajectory) | shown)
        return
    if cost is not None:
        price = f"${cost:.4f} with {settings.judge}"
    elif settings.uses_model:
        price = f"at an unknown price: set `prices` for {settings.judge_model}"
    else:
        price = "at a cost that --judge would show"
    write(printable(f"===== system =====\n{prepared.prompt.system}\n\n===== user =====\n{prepared.prompt.user}\n\n"))
    write(
        f"===== worst case =====\nThe run takes {len(prepared.serialized.text):,} of {settings.budget:,} characters. "
        f"At most {worst.input_tokens:,} tokens in and {worst.output_tokens:,} out, {price}.\n"
    )
    if settings.second_look:
        write(f"A second look may add one call, with at most {settings.budget:,} characters of the run.\n")
    write("\n")
    if prepared.judge.status == "no_content":
        complain(f"run {run.trajectory.id} has no message content, so this prompt would not be sent.")


def _document(trajectory: "Trajectory") -> dict[str, Any]:
    from otel_trajeval.policy import events_of

    own = {field.name: getattr(trajectory, field.name) for field in fields(trajectory)}
    return own | {"context": trajectory.context, "events": events_of(trajectory)}
