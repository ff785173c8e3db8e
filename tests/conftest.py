import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_VENDORS = ("ANTHROPIC_", "OPENAI_", "AWS_", "AZURE_", "GOOGLE_", "OLLAMA_", "PHOENIX_", "MLFLOW_", "LANGFUSE_")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path_factory):
    """A developer's own keys, endpoints and state must not reach a test."""
    for name in list(os.environ):
        if name.startswith(("TRAJEVAL_", "OTEL_", *_VENDORS)):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test ids. Compressed data holds the time, and parallel workers must agree on every id."""
    return argname if isinstance(val, bytes) else None
