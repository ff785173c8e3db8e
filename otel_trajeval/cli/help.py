"""How a command's --help is laid out."""

from typing import Any

from typer.core import TyperCommand


class PlainCommand(TyperCommand):
    """A command whose help names each argument without the Python type that Typer puts after it."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = [(each.param_type_name, each.get_help_record(ctx)) for each in self.get_params(ctx)]
        arguments = [(row[0].partition(" <")[0], row[1]) for kind, row in records if row and kind == "argument"]
        flags = [row for kind, row in records if row and kind == "option"]
        for title, rows in (("Arguments", arguments), ("Options", flags)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
