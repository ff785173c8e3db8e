"""The backends that an address may name."""

import os
from collections.abc import Mapping

from otel_trajeval.backends.address import BackendAddress
from otel_trajeval.backends.base import Backend
from otel_trajeval.backends.http import ApiClient, Credentials
from otel_trajeval.backends.jaeger import Jaeger
from otel_trajeval.backends.langfuse import Langfuse
from otel_trajeval.backends.mlflow import Mlflow
from otel_trajeval.backends.phoenix import Phoenix
from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.settings import Settings
from otel_trajeval.sources import is_backend

BACKENDS: dict[str, type[Backend]] = {"phoenix": Phoenix, "mlflow": Mlflow, "langfuse": Langfuse, "jaeger": Jaeger}


def open_backend(
    location: str, settings: Settings, *, retries: bool = True, environment: Mapping[str, str] = os.environ
) -> Backend:
    """Return the backend at an address, with the credentials in its vendor's variables. It makes no request.

    Without `retries`, each request is tried once, for a caller that has a queue of its own.

    Raises:
        ConfigError: The address or a credential is malformed.
    """
    name = location.strip().partition("+")[0].lower()
    if not is_backend(location):
        raise ConfigError("a backend's address is written like phoenix+http://localhost:6006/shop.")
    if name not in BACKENDS:
        raise ConfigError(f"{name}+...: no such backend. {did_you_mean(name, BACKENDS)}")
    kind = BACKENDS[name]
    address = BackendAddress.parse(location, has_project=bool(kind.project_noun), options=kind.options)
    credentials = _credentials(kind, address, environment)
    return kind(address, ApiClient(kind.title, address.url, credentials, retries=retries), settings)


def _credentials(kind: type[Backend], address: BackendAddress, environment: Mapping[str, str]) -> Credentials:
    headers = kind.headers(environment)
    if not headers:
        return Credentials({}, f"Set {kind.key_variables}." if kind.key_variables else "")
    named = [name for name in kind.address_variables if environment.get(name, "").strip()]
    if named and not any(address.may_have_keys_of(environment[name]) for name in named):
        cause = (
            f"{named[0]} names another host or requires https, so the credentials in {kind.key_variables} were not sent"
        )
        return Credentials({}, f"{cause}. If they are for this one, unset {named[0]}.")
    return Credentials(headers, f"Check {kind.key_variables}.")
