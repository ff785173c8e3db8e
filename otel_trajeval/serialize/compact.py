"""One text in fewer characters, as evidence units. What stays keeps its value, and what goes leaves a mark."""

from collections.abc import Sequence
from dataclasses import dataclass

from otel_trajeval.serialize.logs import excerpt, fold_frames, fold_log
from otel_trajeval.serialize.markup import blob, is_binary, page_text, tighten, without_blobs
from otel_trajeval.serialize.notation import CUT, NEWLINE, indented, inert
from otel_trajeval.serialize.structured import find_json, json_units
from otel_trajeval.serialize.units import Record, split_prose

# JSON and HTML shrink a great deal, so they are read whole up to this many times the limit.
_PARSED_TIMES = 8


@dataclass(frozen=True, slots=True)
class Compacted:
    units: list[str]
    json_share: float = 0.0
    """How much of the text was JSON."""


def compact(text: str, *, records: bool, limit: int, wanted: Sequence[str], enabled: bool = True) -> Compacted:
    """Only excerpts are read of a text longer than `limit`. They include the places of what is `wanted`."""
    text = text.strip()
    if enabled and is_binary(text):
        return Compacted([blob(len(text))])
    if len(text) > limit * (_PARSED_TIMES if enabled and text[:1] in "{[<" else 1):
        text = f"\n{CUT}\n".join(map(inert, excerpt(text, limit, wanted)))
        return Compacted(_prose_units(text, wanted) if enabled else split_prose(indented(text)))
    if not enabled:
        return Compacted(split_prose(indented(inert(text))))
    units: list[str] = []
    position = json_length = 0
    for start, end, value in find_json(text):
        units += _prose_units(page_text(inert(text[position:start])), wanted)
        units += json_units(value, records=records)
        position, json_length = end, json_length + end - start
    units += _prose_units(page_text(inert(text[position:])), wanted)
    if units and units[-1].endswith(NEWLINE):
        last, trimmed = units[-1], units[-1].removesuffix(NEWLINE)
        units[-1] = Record(trimmed, last.depth) if isinstance(last, Record) else trimmed
    return Compacted(units, json_length / max(len(text), 1))


def _prose_units(text: str, wanted: Sequence[str]) -> list[str]:
    return split_prose(indented(tighten(fold_log(fold_frames(without_blobs(text)), wanted)))) if text else []
