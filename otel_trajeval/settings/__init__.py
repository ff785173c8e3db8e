"""Every setting, from flags or arguments, then TRAJEVAL_* variables, then trajeval.yaml."""

from otel_trajeval.settings.loading import Settings, load_settings, value_from_text
from otel_trajeval.settings.schema import (
    DEFAULT_TOKENS_PER_DAY,
    DEFAULT_USD_PER_DAY,
    AssemblySettings,
    EvaluationSettings,
    ExportSettings,
    Price,
    PrivacySettings,
    ReadingSettings,
    ReceiverSettings,
    SpendSettings,
)
from otel_trajeval.settings.trace_links import doubt_about, trace_link

__all__ = [
    "DEFAULT_TOKENS_PER_DAY",
    "DEFAULT_USD_PER_DAY",
    "AssemblySettings",
    "EvaluationSettings",
    "ExportSettings",
    "Price",
    "PrivacySettings",
    "ReadingSettings",
    "ReceiverSettings",
    "Settings",
    "SpendSettings",
    "doubt_about",
    "load_settings",
    "trace_link",
    "value_from_text",
]
