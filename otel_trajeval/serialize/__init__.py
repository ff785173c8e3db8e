"""Write a run as text that fits the judge's budget.

The modules, in the order in which they act:
    render: runs the stages and shares the budget among the texts. Start here, at `serialize`.
    backing: finds the data behind the answers and the writes, which gets its room first.
    outline: lays the run out as sections and steps.
    compact: shortens each text without changing its values, and splits it into units.
    deduplicate: replaces a repeated passage with a reference to the first.
    select: chooses which units of a text to keep when it is still too long.

`notation` defines the marks of the format, and the types that the stages share.
"""

from otel_trajeval.serialize.notation import LEGEND, PREAMBLE, inert
from otel_trajeval.serialize.render import Serialized, Stages, serialize, whole_size

__all__ = ["LEGEND", "PREAMBLE", "Serialized", "Stages", "inert", "serialize", "whole_size"]
