"""The flat set of settings, and the order in which their sources apply."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError

from otel_trajeval.disk.yaml_file import YamlFile, explain
from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.settings.assembly import AssemblySettings
from otel_trajeval.settings.evaluation import EvaluationSettings, ServiceSettings, SpendSettings
from otel_trajeval.settings.export import ExportSettings
from otel_trajeval.settings.privacy import PrivacySettings
from otel_trajeval.settings.processor import ProcessorSettings
from otel_trajeval.settings.reading import ReadingSettings
from otel_trajeval.settings.receiver import ReceiverSettings
from otel_trajeval.settings.store import StoreSettings

PREFIX = "TRAJEVAL_"
CONFIG_VARIABLE = "TRAJEVAL_CONFIG"
DEFAULT_FILE = Path("trajeval.yaml")


class Settings(
    EvaluationSettings,
    SpendSettings,
    PrivacySettings,
    StoreSettings,
    ReadingSettings,
    AssemblySettings,
    ProcessorSettings,
    ExportSettings,
    ReceiverSettings,
    ServiceSettings,
):
    """Each group is a section of docs/configuration.md, in this order, and its docstring is the heading."""

    def for_service(self, service: str | None) -> "Settings":
        own = self.services.get(service or "")
        if own is None:
            return self
        changes = {key: getattr(own, key) for key in own.model_fields_set}
        if own.judge.partition(":")[0] != self.judge.partition(":")[0] and "judge" in changes:
            # One provider's address and key must not be used for another.
            changes = {"judge_url": None, "judge_api_key": None} | changes
        return self.model_copy(update=changes)


def load_settings(config: str | Path | None = None, /, **given: Any) -> Settings:
    """Settings from `given`, where None means not given, then the environment, then the file."""
    file = _config_file(config)
    variables = _from_environment(os.environ)
    given = {key: value for key, value in given.items() if value is not None}
    try:
        return Settings.model_validate({**(_from_file(file) if file else {}), **variables, **given})
    except ValidationError as error:
        location, problem = explain(error, Settings)
        key = str(location[0]) if location else ""
        if key in variables and key not in given:
            raise ConfigError(f"{PREFIX}{key.upper()}: {problem}") from None
        if file and key in file.data and key not in given:
            raise file.error(location, problem) from None
        raise ConfigError(problem) from None


def value_from_text(key: str, text: str) -> Any:
    """A setting as written in a variable or a flag. Lists and maps are YAML, or for a list, parted by commas."""
    field = Settings.model_fields.get(key)
    kinds = {get_origin(kind) or kind for kind in (field.annotation, *get_args(field.annotation))} if field else set()
    if kinds & {dict, list, tuple} and text.lstrip()[:1] in ("[", "{"):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            raise ConfigError(f"{key}: not a valid list or map. Write it as JSON.") from None
    return [item.strip() for item in text.split(",")] if kinds & {list, tuple} else text


def _config_file(config: str | Path | None) -> YamlFile | None:
    if named := config or os.environ.get(CONFIG_VARIABLE):
        return YamlFile.read(Path(named))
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
    """A Service named trajeval puts TRAJEVAL_SERVICE_HOST, TRAJEVAL_PORT_4317_TCP and more into every pod."""
    return name.endswith(("_SERVICE_HOST", "_PORT")) or "_PORT_" in name


def _from_file(file: YamlFile) -> dict[str, Any]:
    if not isinstance(file.data, dict):
        raise file.error((), "expected keys and values, as in `judge: offline`.")
    values = _beside(file.path.parent, file.data)
    if isinstance(services := values.get("services"), dict):
        values["services"] = {
            name: _beside(file.path.parent, own) if isinstance(own, dict) else own for name, own in services.items()
        }
    return values


def _beside(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Take a file's relative paths from its own folder, so that it means the same from anywhere."""
    placed = dict(values)
    for key, value in values.items():
        field = Settings.model_fields.get(key)
        if field and isinstance(value, str):
            path = folder / Path(value).expanduser()
            # `rules` may instead be the name of a shipped profile.
            if Path in (field.annotation, *get_args(field.annotation)) or (key == "rules" and path.is_file()):
                placed[key] = str(path)
    return placed
