"""`trajeval rules check` for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from otel_trajeval.mining.coverage import Coverage


def coverage_text(found: Coverage) -> Iterator[RenderableType]:
    yield Text(f"Rules match {found.matched:,} of {found.outputs:,} outputs ({found.matched / found.outputs:.1%}).")
    if found.matched:
        yield Text()
        yield _matches(found)
    if idle := [use.id for use in found.rules if not use.matches]:
        yield Text(f"\nMatching nothing: {', '.join(idle)}.")
    if found.unmatched:
        yield Text("\nSuspicious, and matched by no rule:")
        yield from (Text(f"{each.support:>7,}  {each.example}") for each in found.unmatched)
    yield Text(f"\n{_drift(found)}")


def _matches(found: Coverage) -> Table:
    columns = (Column("Rule", no_wrap=True), "Status", Column("Matches", justify="right"), "Example")
    table = Table(*columns, box=None, pad_edge=False)
    for use in found.rules:
        if use.matches:
            table.add_row(use.id, use.status, f"{use.matches:,}", Text(use.example or ""))
    return table


def _drift(found: Coverage) -> str:
    if found.unlike_share is None:
        return "This profile has no record of the traffic that it was mined on, so drift is unknown."
    return (
        f"{found.unlike_share:.1%} of the outputs are unlike those that it was mined on. "
        f"Fresh traffic of the same kind would give about {found.expected_unlike:.0%}; well above that, mine again."
    )
