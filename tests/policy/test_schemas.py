import socket

import pytest

from otel_trajeval.policy import CannotCheck
from otel_trajeval.policy.schemas import mismatch

SLOW, TEXT = "^(a+)+$", "a" * 200 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, TEXT),
        ({"items": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": SLOW}}, [TEXT]),
        ({"patternProperties": {SLOW: {}}, "additionalProperties": False}, {TEXT: 1}),
        ({"propertyNames": {"pattern": SLOW}}, {TEXT: 1}),
    ],
)
def test_no_pattern_backtracks(schema, value):
    assert mismatch(schema, value)


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(CannotCheck):
            mismatch({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}, 1)
        with pytest.raises(BlockingIOError):
            server.accept()


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    "schema", [{"$ref": "#"}, {"$ref": "#/$defs/d0", "$defs": DOUBLING}, {"type": "text"}, {"pattern": "(?=a)"}]
)
def test_a_schema_that_cannot_be_applied_does_not_pass(schema):
    with pytest.raises(CannotCheck):
        mismatch(schema, "a")


def test_ordinary_schemas_mean_what_they_say():
    schema = {
        "$defs": {"price": {"multipleOf": 0.01}},
        "additionalProperties": {"items": {"$ref": "#/$defs/price"}, "uniqueItems": True},
    }
    assert mismatch(schema, {"prices": [19.99, 5]}) is None
    assert mismatch(schema, {"prices": [19.999]}) == "prices.0: 19.999 is not a multiple of 0.01"
    assert mismatch(schema, {"prices": [5, 5.0]}) == "prices: [5,5.0] repeats an item"
