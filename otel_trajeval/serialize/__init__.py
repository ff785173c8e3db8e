"""A run as text within a budget: compact, deduplicate, allocate, select, render."""

from otel_trajeval.serialize.notation import LEGEND
from otel_trajeval.serialize.render import Serialized, serialize
from otel_trajeval.serialize.stages import Stages

__all__ = ["LEGEND", "Serialized", "Stages", "serialize"]
