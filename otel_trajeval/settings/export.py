"""Settings for sending spans to a backend."""

from typing import Literal

from pydantic import Field

from otel_trajeval.disk.yaml_file import Strict


class ExportSettings(Strict):
    """Export"""

    emit: Literal["all", "verdicts"] = Field("all", description="Send the original spans too, or only the verdicts.")
    protocol: str | None = Field(None, description="The OTLP protocol of the backend.")
