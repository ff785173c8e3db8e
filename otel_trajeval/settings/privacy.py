"""Settings for redaction and encryption."""

from pydantic import Field, SecretStr

from otel_trajeval.disk.yaml_file import Strict


class PrivacySettings(Strict):
    """Privacy"""

    encryption_key: SecretStr | None = Field(None, description="Encrypts the store and the spool.")
