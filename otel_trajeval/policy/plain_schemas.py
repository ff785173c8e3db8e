"""A quick yes for the usual tool call, whose schema gives only names and types. The library is many times slower."""

from typing import Any

_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "enum",
    "title",
    "description",
    "default",
}
_TYPE_NAMES = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    list: ("array",),
    dict: ("object",),
}


def plainly_fits(schema: Any, value: Any) -> bool:
    """True only if the value fits the schema, which must be valid. False decides nothing: ask the library."""
    if not isinstance(schema, dict):
        return schema is True
    names = _TYPE_NAMES.get(type(value))
    if not (names and schema.keys() <= _KEYWORDS and schema.get("type", names[0]) in names):
        return False
    if "enum" in schema:
        return isinstance(value, str) and value in schema["enum"]
    if isinstance(value, list):
        return all(plainly_fits(schema.get("items", True), item) for item in value)
    if isinstance(value, dict):
        known, other = schema.get("properties", {}), schema.get("additionalProperties", True)
        is_whole = value.keys() >= set(schema.get("required", ()))
        return is_whole and all(plainly_fits(known.get(name, other), item) for name, item in value.items())
    return True
