"""A YAML file read into a pydantic model, with errors that name the line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.util.text import one_line

MAX_BYTES = 4 * 1024 * 1024
# Counted with aliases expanded, since a few lines of them can stand for billions of values.
MAX_VALUES = 500_000

Location = Sequence[str | int]
ModelT = TypeVar("ModelT", bound=BaseModel)


class Strict(BaseModel):
    """The base of everything that users write by hand: frozen, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


@dataclass(frozen=True)
class YamlFile:
    path: Path
    data: Any
    root: yaml.Node | None

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}. Check the path.") from None
        return cls.of(path, content)

    @classmethod
    def of(cls, path: Path, content: bytes) -> "YamlFile":
        """Parse content that is not on disk. Errors name it as `path`."""
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path}: larger than {MAX_BYTES >> 20} MiB. Is this the right file?")
        try:
            loader = yaml.SafeLoader(content)
            root = loader.get_single_node()
            if root is None:
                return cls(path, {}, None)
            _check_shape(path, root)
            return cls(path, loader.construct_document(root), root)
        except yaml.MarkedYAMLError as error:
            line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
            raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}. Check quotes and indents.") from None
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise ConfigError(f"{path}: not valid YAML: {one_line(str(error), 120)}. Save it as UTF-8 YAML.") from None

    def parse(self, model: type[ModelT]) -> ModelT:
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            raise self.error(*explain(error, model)) from None

    def error(self, location: Location, problem: str) -> ConfigError:
        """An error placed on the line of the key at `location`, or of its nearest ancestor in the file."""
        return ConfigError(f"{self.path}:{self.line_of(location)}: {problem}")

    def converted_scalars(self) -> Iterator[tuple[Location, str]]:
        """Yield the place and the spelling of each value that YAML read as something other than text."""
        pending: list[tuple[Location, yaml.Node | None]] = [((), self.root)]
        while pending:
            location, node = pending.pop()
            if isinstance(node, yaml.MappingNode):
                pending += [((*location, key.value), value) for key, value in node.value]
            elif isinstance(node, yaml.SequenceNode):
                pending += [((*location, index), item) for index, item in enumerate(node.value)]
            elif node and not node.tag.endswith(":str"):
                yield location, node.value

    def line_of(self, location: Location) -> int:
        node, line = self.root, 0
        for part in location:
            if isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == str(part):
                        node, line = value, key.start_mark.line
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
        return line + 1


def set_values(model: BaseModel) -> dict[str, Any]:
    """The fields that were given, and not defaulted. Unlike `model_dump`, it leaves nested models as they are."""
    return {key: getattr(model, key) for key in model.model_fields_set}


def explain(error: ValidationError, model: type[BaseModel]) -> tuple[Location, str]:
    """The place of the first problem and a sentence about it. A misspelt key comes first: it causes others."""
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    location = problem["loc"]
    key = ".".join(map(str, location)).removesuffix(".[key]")
    if problem["type"] == "extra_forbidden":
        return location, f"unknown key {key}. {did_you_mean(str(location[-1]), _keys_at(model, location[:-1]))}"
    if problem["type"] == "missing":
        return location, f"{key} is missing. Add it."
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if problem["type"] in ("model_type", "dict_type"):
        message = "expected keys and values, as in `key: value`"
    elif problem["type"] in ("list_type", "tuple_type", "frozen_set_type"):
        message = "expected a list, as in [a, b]"
    ending = "" if message.endswith("?") else "."
    return location, f"{key}: {message}{ending}" if key else f"{message}{ending}"


def _keys_at(model: type[BaseModel], location: Location) -> set[str]:
    models = [model]
    for part in location:
        fields = [field for owner in models for key, field in owner.model_fields.items() if part in (key, field.alias)]
        models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return {field.alias or key for owner in models for key, field in owner.model_fields.items()}


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _check_shape(path: Path, root: yaml.Node) -> None:
    """Refuse a repeated key, of which YAML would silently keep the last, and runaway aliases."""
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
        elif isinstance(node, yaml.MappingNode):
            seen: set[str] = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise ConfigError(f"{path}:{key.start_mark.line + 1}: {key.value} appears twice. Merge them.")
                    seen.add(key.value)
                pending.append(value)
    raise ConfigError(f"{path}: holds more than {MAX_VALUES:,} values once aliases are expanded. Use fewer aliases.")
