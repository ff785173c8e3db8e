"""Settings for turning spans into runs."""

from typing import Literal

from pydantic import Field

from otel_trajeval.disk.yaml_file import Strict


class ReadingSettings(Strict):
    """Reading"""

    group_by: Literal["trace", "conversation"] = Field("trace", description="What counts as one run.")
    root_selector: str | None = Field(
        None,
        description="Makes a run of each span that matches: a span name or `attribute=value`, with `*` as a wildcard.",
    )
