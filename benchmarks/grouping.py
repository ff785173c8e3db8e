"""How well a model groups failures by their cause, on the runs in `planted.py`. It calls the model that you name.

    python -m benchmarks.grouping STORE --judge anthropic:claude-sonnet-5-5

The model diagnoses each run, and then groups its diagnoses. Both are kept in STORE, so a second try pays only for what
is missing. Precision is the share of the pairs of runs in one issue that have one cause. Recall is the share of the
pairs with one cause that are in one issue, so a failure that the judge missed or left ungrouped lowers it.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from math import comb
from pathlib import Path

from benchmarks.planted import planted_runs
from otel_trajeval import Evaluator
from otel_trajeval.issues import read_issues
from otel_trajeval.issues.grouping import group_failures
from otel_trajeval.settings import load_settings


def pairwise(causes: Mapping[str, str | None], groups: Mapping[str, Hashable]) -> tuple[float, float]:
    """Return precision and recall. Both arguments are by run id, and a run with no cause is like no other."""

    def pairs(keys: Iterable[Hashable]) -> int:
        return sum(comb(count, 2) for count in Counter(keys).values())

    right = pairs((causes[run], group) for run, group in groups.items() if causes[run])
    return right / max(pairs(groups.values()), 1), right / pairs(filter(None, causes.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("--judge", required=True)
    parser.add_argument("--judge-url")
    arguments = parser.parse_args()
    settings = load_settings(None, **vars(arguments))
    runs = planted_runs()
    causes = {name: run.cause for name, run in runs.items()}

    with Evaluator(settings) as evaluator:
        verdicts = list(evaluator.evaluate_many([run.log for run in runs.values()]))
    if unanswered := [verdict for verdict in verdicts if verdict.judge.failed]:
        print(f"{len(unanswered)} of {len(runs)} runs have no diagnosis yet: {unanswered[0].judge.error}")
        return 1
    failed = Counter(bool(causes[verdict.trajectory_id]) for verdict in verdicts if verdict.outcome == "fail")
    planted = sum(map(bool, causes.values()))
    print(f"The judge failed {failed[True]} of {planted} failed runs, and {failed[False]} successful ones.")

    if problems := group_failures(arguments.store, settings).problems:
        print(f"The grouping is not finished: {problems[0]}")
        return 1
    issues = read_issues(arguments.store, settings)
    groups = {run_id: ids[0] for (run_id, _), ids in issues.of_run.items() if ids}
    for issue in issues:
        held = Counter(causes[run.verdict.trajectory_id] or "no cause" for run in issue.runs)
        print(f"{issue.title}\n    {', '.join(f'{count} {cause}' for cause, count in held.most_common())}")
    precision, recall = pairwise(causes, groups)
    print(f"{len(issues.by_id)} issues, and {len(issues.ungrouped)} failures ungrouped.")
    print(f"Pairwise precision is {precision:.3f}, and recall {recall:.3f}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
