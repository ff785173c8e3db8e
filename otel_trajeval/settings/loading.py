"""Loads settings from the file, the environment and the caller, in rising order of strength.

Merging is by key, with one exception: a judge's address stays with the provider that it was set for, and a key or
headers stay with their address. Otherwise, overriding `judge` alone could send a credential to the wrong server.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import ValidationError

from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.settings.schema import (
    AlertSettings,
    AssemblySettings,
    EvaluationSettings,
    ExportSettings,
    PrivacySettings,
    ProcessorSettings,
    ReadingSettings,
    ReceiverSettings,
    ServiceSettings,
    SpendSettings,
    StoreSettings,
)
from otel_trajeval.util.json import parse_or_none
from otel_trajeval.util.yaml import YamlFile, explain, set_values

CREDENTIAL_KEYS = ("judge_api_key", "judge_headers")
SERVER_KEYS = ("judge_url", *CREDENTIAL_KEYS)

Values = Mapping[str, Any]


def provider_of(judge: str | None) -> str | None:
    """Return the provider in a `judge` setting, or None if it names no model."""
    return judge.partition(":")[0] if judge and ":" in judge else None


def keep_servers_apart(values: Values, services: Mapping[str, EvaluationSettings], sources: Sequence[Values]) -> Values:
    """Correct the merged settings, so that each judge has only the address and key that were set for it.

    Args:
        values: The plain merge of `sources`, already validated.
        services: The services in that merge.
        sources: Each source's values, the weakest first.

    Raises:
        ConfigError: An address or key could be meant for either of two providers.
    """
    named = [provider_of(source.get("judge")) for source in sources]
    services_rank = max((rank for rank, source in enumerate(sources) if "services" in source), default=0)
    if not any(named):
        kept = {name: _own_values(service, sources[: services_rank + 1], sources) for name, service in services.items()}
        return _without(SERVER_KEYS, values) | _server(sources) | {"services": kept}
    shared = provider_of(values["judge"])
    # A source's own model, or else the nearest weaker source's, or else the nearest stronger one's.
    owners = [next(filter(None, named[rank::-1] + named[rank:])) for rank in range(len(sources))]

    def sources_of(provider: str | None, count: int = len(sources)) -> list[Values]:
        return [source for source, owner in zip(sources[:count], owners, strict=False) if owner == provider]

    def server_of(provider: str | None) -> dict[str, Any]:
        return _server(sources_of(provider))

    def check(key: str, source: Values, rank: int, provider: str | None, server: Values) -> None:
        """Refuse an address or key whose provider is ambiguous, since a wrong guess would leak a key or a run."""
        if source.get(key) and not named[rank] and provider not in (None, owners[rank]) and key not in server:
            raise ConfigError(
                f"{key}: it is set with no model, and could be for {owners[rank]} or for {provider}. "
                "Set it beside its judge: in a service, the file, the variables or the flags."
            )

    kept = {}
    for name, service in services.items():
        provider = provider_of(service.judge) if "judge" in service.model_fields_set else shared
        own = _own_values(service, sources_of(provider, services_rank + 1), sources_of(provider))
        if "judge" in own:
            server = server_of(provider)
            if has_own_address(own, server.get("judge_url")):
                server = _without(CREDENTIAL_KEYS, server)
            own = server | own
        elif shared != owners[services_rank]:
            check("judge_url", own, services_rank, shared, server_of(shared))
            own = _without(SERVER_KEYS, own)
        kept[name] = own
    judge_so_far = None
    for rank, source in enumerate(sources):
        check("judge_url", source, rank, shared, server_of(shared))
        judge_so_far = source.get("judge", judge_so_far)
        if not provider_of(judge_so_far):  # as this source has it, only services name models
            for key, own in product(SERVER_KEYS, kept.values()):
                check(key, source, rank, provider_of(own.get("judge")), own)
    return _without(SERVER_KEYS, values) | server_of(shared) | {"services": kept}


def has_own_address(service: Values, shared_url: str | None) -> bool:
    """Whether a service names another server than the shared one. It then does not get the shared key."""
    return "judge_url" in service and not _same(service["judge_url"], shared_url)


def _server(sources: Sequence[Values]) -> dict[str, Any]:
    """The strongest address, with the strongest of each credential unless that was set for another address.

    A credential is for the address in its own source or a weaker one. With none, one beside a model is for the
    provider's API, and one on its own is for the next address that is set.
    """
    server: dict[str, Any] = {}
    is_for_the_api: dict[str, bool] = {}
    for source in sources:
        url = server.get("judge_url")
        if has_own_address(source, url):
            server = _without([key for key in CREDENTIAL_KEYS if url or is_for_the_api.get(key)], server)
        server |= {key: source[key] for key in SERVER_KEYS if key in source}
        is_for_the_api |= {key: bool(provider_of(source.get("judge"))) for key in CREDENTIAL_KEYS if key in source}
    return server


def _own_values(service: EvaluationSettings, so_far: Sequence[Values], sources: Sequence[Values]) -> dict[str, Any]:
    """Return a service's own values, without its credentials if a stronger source has since changed its address."""
    own = set_values(service)
    if "judge_url" not in own and not _same(_server(so_far).get("judge_url"), _server(sources).get("judge_url")):
        return _without(CREDENTIAL_KEYS, own)
    return own


def _same(url: str | None, other: str | None) -> bool:
    return str(url or "").rstrip("/") == str(other or "").rstrip("/")


def _without(keys: Sequence[str], values: Values) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


PREFIX = "TRAJEVAL_"
CONFIG_VARIABLE = "TRAJEVAL_CONFIG"
DEFAULT_FILE = Path("trajeval.yaml")
_FILE, _VARIABLES, _GIVEN = range(3)

_S = TypeVar("_S", bound=EvaluationSettings)


class Settings(
    EvaluationSettings,
    SpendSettings,
    PrivacySettings,
    StoreSettings,
    AlertSettings,
    ReadingSettings,
    AssemblySettings,
    ProcessorSettings,
    ExportSettings,
    ReceiverSettings,
    ServiceSettings,
):
    """All the settings. Each base class is a section of docs/configuration.md, headed by its docstring."""

    _overridden_judges: tuple[str, ...] = ()

    @property
    def overridden_judges(self) -> tuple[str, ...]:
        """The models that weaker sources named, in place of which `judge` is used."""
        return self._overridden_judges

    @property
    def has_policy(self) -> bool:
        """Whether any service has a policy."""
        return any(self.for_service(service).policy for service in (None, *self.services))

    def for_service(self, service: str | None) -> "Settings":
        """Return these settings with one service's overrides applied."""
        own = self.services.get(service or "")
        if own is None:
            return self
        changes = set_values(own)
        if "judge" in changes and not self._shares_server_with(own):
            changes = dict.fromkeys(SERVER_KEYS) | changes
        if has_own_address(changes, self.judge_url):
            changes = dict.fromkeys(CREDENTIAL_KEYS) | changes
        return self.model_copy(update=changes)

    def _shares_server_with(self, service: EvaluationSettings) -> bool:
        """Whether a service that names its own judge inherits the shared address and key."""
        if not self.uses_model:
            # The address can only be meant for the services. Without it, their runs would go to the public API.
            # The key goes only with it, since nothing says whose key it is.
            return self.judge_url is not None and set_values(service).get("judge_url", self.judge_url) == self.judge_url
        return provider_of(service.judge) == provider_of(self.judge)


def load_settings(config: str | Path | None = None, /, **given: Any) -> Settings:
    """Load the settings. Arguments override `TRAJEVAL_*` variables, which override the file.

    Args:
        config: The file. By default it is `$TRAJEVAL_CONFIG`, or else `trajeval.yaml` if that exists.
        given: Settings by name. None means not given.

    Raises:
        ConfigError: A setting is unknown or invalid. The message says where it was set.
    """
    file = _config_file(config)
    variables = _from_environment(os.environ)
    given = {key: value for key, value in given.items() if value is not None}
    sources = _from_file(file) if file else {}, _resolve_paths(Path(), variables), _resolve_paths(Path(), given)
    values = {key: value for source in sources for key, value in source.items()}
    services = _valid(Settings, values, sources, file).services
    for rank, source in enumerate(sources):
        if "judge" in source:  # one that is overridden still says whose an address is
            _valid(EvaluationSettings, {"judge": source["judge"]}, sources[: rank + 1], file)
    settings = _valid(Settings, keep_servers_apart(values, services, sources), sources, file)
    named = [source["judge"] for source in sources if "judge" in source]
    settings._overridden_judges = tuple(filter(provider_of, named[:-1]))
    return settings


def value_from_text(key: str, text: str) -> Any:
    """A setting as written in a variable or a flag. Lists and maps are YAML, or for a list, parted by commas."""
    field = Settings.model_fields.get(key)
    kinds = {get_origin(kind) or kind for kind in (field.annotation, *get_args(field.annotation))} if field else set()
    if kinds & {dict, list, tuple} and text.lstrip()[:1] in ("[", "{"):
        try:
            # Not all JSON is YAML: it may be indented with tabs.
            return parse_or_none(text) or yaml.safe_load(text)
        except (yaml.YAMLError, RecursionError, ValueError):
            raise ConfigError(f"{key}: not a valid list or map. Write it as JSON.") from None
    return [item.strip() for item in text.split(",")] if kinds & {list, tuple} else text


def _valid(model: type[_S], values: Values, sources: Sequence[Values], file: YamlFile | None) -> _S:
    """Validate `values`. An error is reported against the strongest source that sets its key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        location, problem = explain(error, model)
    key = str(location[0]) if location else ""
    rank = max((rank for rank, source in enumerate(sources) if key in source), default=_GIVEN)
    if rank == _FILE and file:
        raise file.error(location, problem)
    raise ConfigError(f"{PREFIX}{key.upper()}: {problem}" if rank == _VARIABLES else problem)


def _config_file(config: str | Path | None) -> YamlFile | None:
    if named := config or os.environ.get(CONFIG_VARIABLE):
        return YamlFile.read(Path(named))
    if not DEFAULT_FILE.is_file() and (misnamed := DEFAULT_FILE.with_suffix(".yml")).is_file():
        raise ConfigError(f"{misnamed}: settings are read from {DEFAULT_FILE}. Rename it, or name it with --config.")
    return YamlFile.read(DEFAULT_FILE) if DEFAULT_FILE.is_file() else None


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for name, text in environment.items():
        if not name.startswith(PREFIX) or name == CONFIG_VARIABLE or not text or _set_by_kubernetes(name):
            continue
        key = name.removeprefix(PREFIX).lower()
        if key not in Settings.model_fields:
            known = [PREFIX + key.upper() for key in Settings.model_fields]
            raise ConfigError(f"{name}: unknown variable. {did_you_mean(name, known)}")
        values[key] = value_from_text(key, text)
    return values


def _set_by_kubernetes(name: str) -> bool:
    """Whether Kubernetes set this variable, as it does in every pod when a Service is named trajeval."""
    return name.endswith(("_SERVICE_HOST", "_PORT")) or "_PORT_" in name


def _from_file(file: YamlFile) -> dict[str, Any]:
    if not isinstance(file.data, dict):
        raise file.error((), "expected keys and values, as in `judge: offline`.")
    return _resolve_paths(file.path.parent, file.data)


def _resolve_paths(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Expand `~`, and take relative paths from `folder`, so that a file means the same from anywhere."""
    placed = dict(values)
    for key, value in values.items():
        if key == "services" and isinstance(value, dict):
            placed[key] = {
                name: _resolve_paths(folder, own) if isinstance(own, dict) else own for name, own in value.items()
            }
        elif isinstance(value, str | Path) and _is_path(key, str(value), folder):
            if "\0" in str(value):
                raise ConfigError(f"{key}: a path cannot hold a NUL character. Check its backslashes.")
            path = folder / _expanded(Path(value))
            # Left as written if nothing changed, or ./retail would become the shipped profile's name.
            placed[key] = value if path == Path(value) else str(path)
    return placed


def _is_path(key: str, text: str, folder: Path) -> bool:
    if key == "rules":
        # A bare word may instead be the name of a shipped profile.
        return not re.fullmatch(r"[\w-]{0,60}", text) or (folder / text).is_file()
    field = Settings.model_fields.get(key)
    return field is not None and Path in get_args(field.annotation)


def _expanded(path: Path) -> Path:
    """Expand `~`. As in a shell, `~name` stays as it is if there is no such user."""
    with suppress(RuntimeError):
        return path.expanduser()
    return path
