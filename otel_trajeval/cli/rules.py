"""`trajeval rules mine` and `trajeval rules check`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option, Typer

from otel_trajeval.cli import options
from otel_trajeval.cli.help import PlainCommand
from otel_trajeval.cli.output import (
    JUDGE_FAILED,
    Problems,
    announce_cap,
    complain,
    progress,
    show,
    write,
    write_json,
)
from otel_trajeval.errors import ConfigError, InputError

if TYPE_CHECKING:
    from otel_trajeval.mining import Cluster, Corpus, ProfileBuilder
    from otel_trajeval.settings import Settings

app = Typer(help="Make a rule profile from past runs, or check one.", no_args_is_help=True, rich_markup_mode=None)

Destination = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Where the profile goes.  [default: standard output]")
]
MaxCalls = Annotated[int, Option(min=1, metavar="N", help="The most model calls to make.")]
ChunkTokens = Annotated[int, Option(min=1000, metavar="N", help="About how many tokens of outputs go in one call.")]


@app.command(cls=PlainCommand)
def mine(
    context: Context,
    paths: options.Paths,
    destination: Destination = None,
    rules: options.Rules = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    max_calls: MaxCalls = 8,
    chunk_tokens: ChunkTokens = 12_000,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Add rules to a profile for the failures in past runs.

    The runs' outputs are grouped first. With no model, the rules are only drafted.
    """
    from otel_trajeval.mining import ProfileBuilder, RuleTrial, cluster, draft, profile_text, remember, starting_point
    from otel_trajeval.signals import load_profile

    settings = options.settings_from(context.params)
    if destination and (destination.is_dir() or not destination.parent.is_dir()):
        raise ConfigError(f"{destination}: no file can be written there. Name a file in a folder that exists.")
    start, problems = starting_point(settings.rules), Problems()
    corpus = _corpus(paths, settings, problems)
    clusters, builder = cluster(corpus), ProfileBuilder(load_profile(settings.rules), RuleTrial(corpus))
    answered = True
    if settings.uses_model:
        announce_cap(settings)
        answered = _ask_model(clusters, builder, settings, max_calls=max_calls, chunk_tokens=chunk_tokens)
    elif left := draft(clusters, builder):
        complain(f"{left:,} smaller suspicious clusters were not drafted. Mine again with --rules on the result.")
    for refusal in builder.refusals:
        complain(f"rule {refusal.rule} was refused: {refusal.reason}.")
    _save(profile_text(start, builder.admitted, remember(corpus, clusters)), destination)
    complain(
        f"runs: {corpus.runs:,}, outputs: {corpus.size:,}, clusters: {len(clusters):,}, "
        f"rules to review: {len(builder.admitted)}, refused: {len(builder.refusals)}."
    )
    problems.exit_if_any()
    if not answered:
        raise Exit(JUDGE_FAILED)


@app.command(cls=PlainCommand)
def check(
    context: Context,
    paths: options.Paths,
    rules: options.Rules = None,
    output: options.Format = options.TextOrJson.text,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Show what a profile matches.

    It also shows how much of the traffic is unlike what the profile was mined on.
    """
    from otel_trajeval.mining import coverage, coverage_sections
    from otel_trajeval.reports import for_terminal
    from otel_trajeval.signals import load_profile

    settings = options.settings_from(context.params)
    profile, problems = load_profile(settings.rules), Problems()
    found = coverage(_corpus(paths, settings, problems), profile)
    if output is options.TextOrJson.json:
        write_json(found)
    else:
        show(for_terminal(coverage_sections(found)))
    problems.exit_if_any()


def _corpus(paths: list[str], settings: "Settings", problems: Problems) -> "Corpus":
    from otel_trajeval.mining import read_corpus
    from otel_trajeval.privacy import Redactor

    corpus = read_corpus((run.trajectory for run in options.load_runs(paths, settings, problems)), Redactor(settings))
    if corpus.outputs:
        return corpus
    problems.exit_if_any()
    raise InputError("no step of these runs has an output. Turn on content capture in the agent's instrumentation.")


def _ask_model(
    clusters: list["Cluster"], builder: "ProfileBuilder", settings: "Settings", *, max_calls: int, chunk_tokens: int
) -> bool:
    """Have the model propose rules, and return whether every call was answered."""
    from otel_trajeval.llm import JudgeClient, JudgeLimits
    from otel_trajeval.mining import synthesise

    with closing(JudgeLimits(settings)) as limits, progress("Asking the model") as advance:
        client = JudgeClient(settings, limits)
        calls, unread = synthesise(
            clusters, builder, client, chunk_tokens=chunk_tokens, max_calls=max_calls, on_call=advance
        )
    errors = dict.fromkeys(call.error for call in calls if call.error)
    for error in errors:
        complain(f"{settings.judge}: {error}")
    if unread:
        complain(f"the model did not read {unread:,} clusters.{'' if errors else ' Raise --max-calls to send them.'}")
    costs = [call.cost_usd for call in calls]
    cost = "unknown" if None in costs else f"${sum(filter(None, costs)):.4f}"
    tokens = sum(call.input_tokens + call.output_tokens for call in calls)
    complain(f"model calls: {sum(call.calls for call in calls)}, tokens: {tokens:,}, cost: {cost}.")
    return not errors


def _save(text: str, destination: Path | None) -> None:
    if destination is None:
        write(text)
        return
    try:
        destination.write_text(text, encoding="utf-8")
    except OSError as error:
        write(text)
        raise ConfigError(f"{destination}: {error.strerror}. The profile went to standard output instead.") from None
