"""A report as sections of lines and tables, rendered for the terminal or as Markdown, and its number formats.

Every string in a section is text, never markup.
"""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from otel_trajeval.reports.statistics import Estimate
from otel_trajeval.util.text import one_line

_LINE_CHARS = 400
OFFLINE_NOTE = (
    "The offline judge uses no model, so it cannot find mistakes in reasoning, choices or answers. "
    "To look for those, run diagnose with --judge PROVIDER:MODEL."
)
"""Goes with every count of failures that no model had a part in, since such a count is only a lower bound."""


class Quoted(str):
    """Text that may come from a trace. In Markdown it goes in a code span."""


@dataclass(frozen=True)
class Section:
    """A heading with lines of text and a table below it. One that has neither is not shown."""

    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    """A name that starts with > heads a column of numbers."""
    rows: Sequence[Sequence[str | Sequence[str]]] = ()
    """A cell is a line, or several of which the first is the main one."""
    limit: int | None = None
    """The most rows to show."""

    @property
    def shown(self) -> Iterator[list[Sequence[str]]]:
        for row in self.rows[: self.limit]:
            yield [[cell] if isinstance(cell, str) else [line for line in cell if line] for cell in row]

    @property
    def footer(self) -> str:
        hidden = len(self.rows) - len(self.rows[: self.limit])
        return f"And {hidden:,} more, which --format json lists." if hidden else ""


def for_terminal(sections: Iterable[Section]) -> RenderableType:
    parts: list[RenderableType] = []
    for section in _with_content(sections):
        parts += [Text(), Text(_line(section.title), style="bold"), *(Text(_line(line)) for line in section.lines)]
        if section.rows:
            parts.append(_table(section))
        if section.footer:
            parts.append(Text(section.footer, style="dim"))
    return Group(*parts[1:])


def as_markdown(sections: Iterable[Section]) -> str:
    blocks: list[str] = []
    for section in _with_content(sections):
        blocks += [f"{'###' if blocks else '##'} {section.title}", *map(_inline, section.lines)]
        if section.rows:
            rows = [
                [name.removeprefix(">") for name in section.header],
                ["---:" if name.startswith(">") else "---" for name in section.header],
                *(
                    ["<br>".join(_inline(line, in_table=True) for line in cell) for cell in row]
                    for row in section.shown
                ),
            ]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        if section.footer:
            blocks.append(section.footer)
    return "\n\n".join(blocks) + "\n"


def _with_content(sections: Iterable[Section]) -> Iterator[Section]:
    return (section for section in sections if section.lines or section.rows)


def _table(section: Section) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", collapse_padding=True)
    for name in section.header:
        numeric = name.startswith(">")
        table.add_column(
            name.removeprefix(">"), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in section.shown:
        table.add_row(*map(_cell, row))
    return table


def _cell(lines: Sequence[str]) -> Text:
    return Text("\n").join(Text(_line(line), style="dim" if index else "") for index, line in enumerate(lines))


def _line(text: str) -> str:
    return one_line(text, _LINE_CHARS)


def _inline(text: str, *, in_table: bool = False) -> str:
    """Render one line. Quoted text goes in a code span, where GitHub makes no links, mentions or emoji."""
    line = _line(text)
    if not (isinstance(text, Quoted) and line):
        return line
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    # Renderers disagree on an escaped bar that follows a backslash, and the wrong reading would end the cell.
    line = line.replace("\\|", "\\ |").replace("|", "\\|") if in_table else line
    return f"{fence} {line} {fence}" if "`" in line or line.endswith("\\") else f"{fence}{line}{fence}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}".replace(".0%", "%")


def percent_range(share: Estimate) -> str:
    return f"{percent(share.value)} (95% CI {percent(share.low)} to {percent(share.high)})"


def points(change: Estimate) -> str:
    return f"{change.value * 100:+.1f} points (95% CI {change.low * 100:+.1f} to {change.high * 100:+.1f})"


def figure(number: float, *, signed: bool = False) -> str:
    """Format a number with three significant digits, and never an exponent."""
    text = f"{number:,.0f}" if abs(number) >= 100 else f"{float(f'{number:.3g}'):f}".rstrip("0").rstrip(".")
    return f"+{text}" if signed and number > 0 else text


def moment(time_ns: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(time_ns // 10**9))


@dataclass(frozen=True)
class Unpadded:
    """Renders its content without the spaces that Rich pads lines with, which would show in files and diffs."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for line in Segment.split_lines(console.render(self.content, options)):
            while line and not line[-1].text.strip(" "):
                line.pop()
            if line:
                line[-1] = line[-1]._replace(text=line[-1].text.rstrip(" "))
            yield from line
            yield Segment.line()
