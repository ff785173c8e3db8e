"""Facts about a run that need no model: each step's status and effect, and whether a value has a source."""

from otel_trajeval.signals.grounding import KnownValues, has_unplaced_loss, shows_media, with_sources
from otel_trajeval.signals.marking import find_hints, is_lookup, mark, name_parts, reports_failure, tool_effect
from otel_trajeval.signals.numbers import Figure, figures_in, numbers_in
from otel_trajeval.signals.profile import MAX_RULES, MinedOn, Profile, ProfileFile, Rule, load_profile, shipped_names

__all__ = [
    "MAX_RULES",
    "Figure",
    "KnownValues",
    "MinedOn",
    "Profile",
    "ProfileFile",
    "Rule",
    "figures_in",
    "find_hints",
    "has_unplaced_loss",
    "is_lookup",
    "load_profile",
    "mark",
    "name_parts",
    "numbers_in",
    "reports_failure",
    "shipped_names",
    "shows_media",
    "tool_effect",
    "with_sources",
]
