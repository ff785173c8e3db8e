"""Settings for when a trace closes, and how its verdict is delivered."""

from typing import Literal

from pydantic import Field

from otel_trajeval.disk.yaml_file import Strict


class AssemblySettings(Strict):
    """Assembly and delivery"""

    delivery: Literal["markers", "annotate"] = Field("markers", description="How the verdict gets into the trace.")
