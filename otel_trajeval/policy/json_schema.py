"""JSON Schema validation that is safe on a schema from a trace: no network, no backtracking and bounded work."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from otel_trajeval.errors import did_you_mean
from otel_trajeval.policy.results import CannotCheck, shown
from otel_trajeval.util.json import canonical, dumps, leaves, loads
from otel_trajeval.util.regex import checked_regex, compile_regex
from otel_trajeval.util.text import one_line, well_formed

Keyword = Callable[[Any, Any, Any, Any], Any]

# A few references can stand for billions of comparisons, so each validation gets an allowance.
BASE_WORK = 5_000
WORK_PER_VALUE = 100
CHARACTERS_PER_WORK = 1_000
_work_left: ContextVar[list[int]] = ContextVar("schema_work_left")

_GEMINI_TYPES = {"ARRAY", "BOOLEAN", "INTEGER", "NULL", "NUMBER", "OBJECT", "STRING"}
_PASSIVE_KEYWORDS = {
    "$comment", "$defs", "default", "description", "else", "examples", "maxContains", "minContains", "then", "title",
}  # fmt: skip


def mismatch(schema: Any, value: Any) -> str | None:
    """Say how a value first fails a schema, or return None. Raises CannotCheck if the schema cannot be applied."""
    try:
        validator = _validator(dumps(schema))
        _work_left.set([BASE_WORK + WORK_PER_VALUE * sum(_work(leaf) for _, leaf in leaves(value))])
        error = next(validator.iter_errors(value), None) if validator else None
    except CannotCheck:
        raise
    except Exception as failure:  # a broken schema can fail anywhere in the library
        raise CannotCheck(f"the schema cannot be applied ({type(failure).__name__})") from None
    if validator is None:
        raise CannotCheck("the schema is not valid JSON Schema 2020-12")
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path))
    message = error.message.replace(repr(error.instance), shown(error.instance), 1)
    if error.validator == "not" and isinstance(ruled_out := error.validator_value, dict) and "description" in ruled_out:
        message = f"{shown(error.instance)} is {ruled_out['description']}"
    return one_line(f"{place}: {message}" if place else message, 300)


def validate(schema: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for a mistake in a policy's schema, also for a misspelt keyword, which would be ignored."""
    from referencing.jsonschema import DRAFT202012

    if problem := _schema_problem(schema):
        raise ValueError(f"not a valid JSON Schema: {problem}. Correct that keyword")
    known = (set(_validator_class().VALIDATORS) | _PASSIVE_KEYWORDS) - {"format", "$dynamicRef"}
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), dict):
            for keyword in part.keys() - known:
                raise ValueError(f"{keyword} is not a keyword that is checked. {did_you_mean(keyword, known)}")
            for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
                checked_regex(pattern)
            if "$ref" in part:
                _validate_reference(part["$ref"], schema)
            pending.extend(DRAFT202012.subresources_of(part))
    return schema


def _validate_reference(reference: str, schema: dict[str, Any]) -> None:
    if reference not in ("#", *(f"#/$defs/{name}" for name in schema.get("$defs", ()))):
        raise ValueError(f"{reference} is not in this schema, and nothing is fetched. Put it under $defs")


def _schema_problem(schema: Any) -> str | None:
    from jsonschema import Draft202012Validator as Stock

    error = next(Stock(Stock.META_SCHEMA).iter_errors(schema), None)
    return one_line(f"{'.'.join(map(str, error.absolute_path))}: {error.message}", 200) if error else None


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    from referencing import Registry

    schema = _without_dialects(loads(text))
    # For unevaluatedProperties the library applies patternProperties itself, with `re`, which can backtrack.
    if _schema_problem(schema) or ('"patternProperties"' in text and '"unevaluatedProperties"' in text):
        return None
    return _validator_class()(schema, registry=Registry())


def _without_dialects(value: Any) -> Any:
    """Drop `$schema`, which would switch a subschema back to the library's keywords, and read Gemini's spelling."""
    if not isinstance(value, dict):
        return [_without_dialects(item) for item in value] if isinstance(value, list) else value
    schema = {key: _without_dialects(item) for key, item in value.items() if key != "$schema"}
    # Gemini writes its types in capitals, and takes `nullable` from OpenAPI.
    if isinstance(kind := schema.get("type"), str) and (kind in _GEMINI_TYPES or schema.get("nullable") is True):
        schema["type"] = [kind.lower(), "null"] if schema.get("nullable") is True else kind.lower()
    return schema


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator as Stock
    from jsonschema.validators import extend

    keywords: dict[str, Keyword] = {
        **Stock.VALIDATORS,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    }
    return extend(Stock, {name: _metered(keyword) for name, keyword in keywords.items()})  # type: ignore[no-untyped-call]


def _work(value: Any) -> int:
    return 1 + (len(value) // CHARACTERS_PER_WORK if isinstance(value, str) else 0)


def _metered(keyword: Keyword) -> Keyword:
    """Make a keyword count against the validation's allowance of work."""

    def metered(validator: Any, setting: Any, value: Any, schema: Any) -> Any:
        left = _work_left.get()
        left[0] -= _work(value)
        if left[0] < 0:
            raise CannotCheck("the schema takes too much work to apply")
        return keyword(validator, setting, value, schema)

    return metered


def _error(message: str) -> Exception:
    from jsonschema import ValidationError

    return ValidationError(message)


def _found_in(pattern: str, text: str) -> bool:
    return compile_regex(pattern).search(well_formed(text)) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not _found_in(pattern, value):
        yield _error(f"{value!r} does not match {pattern}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Iterator[Exception]:
    for name in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if _found_in(pattern, name):
                yield from validator.descend(value[name], inner, path=name)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Exception]:
    for name in value if isinstance(value, dict) else ():
        patterns = schema.get("patternProperties", ())
        if name in schema.get("properties", ()) or any(_found_in(pattern, name) for pattern in patterns):
            continue
        if inner is False:
            yield _error(f"{shown(name)} is not expected")
        else:
            yield from validator.descend(value[name], inner, path=name)


def _unique_items(validator: Any, unique: bool, value: Any, schema: Any) -> Iterator[Exception]:
    if unique and isinstance(value, list) and len(set(map(canonical, value))) < len(value):
        yield _error(f"{value!r} repeats an item")


def _multiple_of(validator: Any, unit: float, value: Any, schema: Any) -> Iterator[Exception]:
    """Check `multipleOf` in decimal, since 19.99 is no multiple of 0.01 in binary."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
        yield _error(f"{value!r} is not a multiple of {unit}")
