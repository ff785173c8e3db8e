"""Settings for the verdict store."""

from pathlib import Path

from pydantic import Field

from otel_trajeval.disk.yaml_file import Strict


class StoreSettings(Strict):
    """Store"""

    store: Path | None = Field(None, description="A folder in which verdicts and redacted trajectories are kept.")
    retention_days: float = Field(30, gt=0, description="How long they are kept.")
