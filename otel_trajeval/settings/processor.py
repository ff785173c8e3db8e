"""Settings of the span processor."""

from pydantic import Field

from otel_trajeval.disk.yaml_file import Strict


class ProcessorSettings(Strict):
    """Processor"""

    receiver: str | None = Field(None, description="A receiver that evaluates in place of this process.")
