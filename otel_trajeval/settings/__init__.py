"""Every setting, from flags or arguments, then TRAJEVAL_* variables, then trajeval.yaml."""

from otel_trajeval.settings.loading import Settings, load_settings

__all__ = ["Settings", "load_settings"]
