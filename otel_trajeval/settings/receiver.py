"""Settings of the OTLP receiver."""

from pydantic import Field

from otel_trajeval.disk.yaml_file import Strict


class ReceiverSettings(Strict):
    """Receiver"""

    forward: str | None = Field(None, description="The backend to which spans and verdicts are sent.")
