"""`trajeval issues group`: has a model sort the new failures into issues."""

from typing import Annotated

from typer import Context, Exit, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.alerts import alerting
from otel_trajeval.cli.issues.arguments import StorePath
from otel_trajeval.cli.output import JUDGE_FAILED, Problems, announce_cap, complain, console, progress
from otel_trajeval.util.text import counted


def group(
    context: Context,
    path: StorePath,
    judge: Annotated[str | None, Option(metavar="SPEC", help="The model, as PROVIDER:MODEL.")] = None,
    judge_url: options.JudgeUrl = None,
    max_usd_per_day: options.MaxUsd = None,
    max_tokens_per_day: options.MaxTokens = None,
    data_dir: options.DataDir = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Have a model group and name the failures that are new."""
    from otel_trajeval.issues.grouping import group_failures
    from otel_trajeval.store import is_store

    settings = options.settings_from(context.params)
    announce_cap(settings)
    problems, has_alerts = Problems(), bool(settings.alert_webhook) and is_store(path)
    with alerting(settings.model_copy(update={"store": path}), problems, wanted=has_alerts) as send_alerts:
        with progress("Grouping"):
            done = group_failures(path, settings)
        send_alerts(done.run_ids)
    if not (done.calls or done.left):
        console().print("No failure is ungrouped.")
        return
    cost = "at an unknown cost" if done.cost_usd is None else f"for ${done.cost_usd:.4f}"
    console().print(
        f"Grouped {counted(done.grouped, 'failure')}, and made {counted(len(done.created), 'issue')}. "
        f"Judge calls: {done.calls:,}, {cost}."
    )
    for problem in dict.fromkeys(done.problems):
        complain(problem)
    if done.left:
        complain(f"{counted(done.left, 'failure')} left ungrouped. Run the command again to have another try.")
        raise Exit(JUDGE_FAILED)
    problems.exit_if_any()
