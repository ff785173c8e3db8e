import json

import pytest

from otel_trajeval.errors import ConfigError
from otel_trajeval.policy import load_policy
from otel_trajeval.policy.schema import json_schema
from tests.support.paths import ROOT
from tests.support.policies import SKETCH, write_policy


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("aftr: [b]", "Did you mean after?"),
        ("effect: delete", "'read' or 'write'"),
        ("after: b", "tools.a.after"),
        ("after: ['b|']", "a name is empty"),
        ("after: [a]", "cycle"),
        ("arguments: {n: {maximun: 1}}", "Did you mean maximum?"),
        ("arguments: {n: {items: {maximum: ten}}}", "not a valid JSON Schema"),
        ("arguments: {n: {pattern: '(?=a)'}}", "RE2"),
        ("arguments: {n: {$ref: other.json}}", "nothing is fetched"),
        ('arguments: {n: {not: {pattern: "\\bdrop"}}}', "single quotes"),
        ("arguments: {n: {not: {enum: [NO, RU]}}}", "does not read NO as text"),
        ("arguments: {n: {const: 0123}}", "does not read 0123 as text"),
        ("conditions: {c: 'args.n < 100'}", "backticks"),
        ("conditions: {c: 'args.s == \"open\"'}", "single quotes"),
        ("conditions: {c: 'lenght(args.s)'}", "Did you mean length?"),
        ("conditions: {c: 'length(args.s, args.t)'}", "cannot take 2"),
        ("conditions: {c: ''}", "not valid JMESPath"),
        ("approval:", "has no value"),
        ("approval: {by: []}", "at least 1"),
        ("python: [absent.py:f]", "cannot import"),
        ("python: [json:absent]", "cannot import"),
        ("python: [json:dumps]", "def dumps(call, history)"),
        ("python: [f]", "FILE.py:NAME"),
    ],
)
def test_a_mistake_stops_start_up_and_names_its_line(tmp_path, rule, cause):
    with pytest.raises(ConfigError) as raised:
        load_policy(write_policy(tmp_path, f"tools:\n  a:\n    review: true\n    {rule}\n"))
    assert "policy.yaml:4: " in str(raised.value) and cause in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize("key", ["pay, wire", "^pay_", "pay$", "(pay|wire)_invoice", "{pay,wire}_invoice", r"pay_\w+"])
def test_a_list_or_a_regular_expression_is_no_tools_name(tmp_path, key):
    with pytest.raises(ConfigError, match=r"policy.yaml:2: .*Write a\|b"):
        load_policy(write_policy(tmp_path, f"tools:\n  '{key}': {{forbidden: true}}\n"))


def test_plain_values_and_odd_names_load(tmp_path):
    text = "tools: {'Search (web)': {forbidden: yes, arguments: {n: {enum: ['NO', true, null, -1.5, 0]}}}}"
    assert load_policy(write_policy(tmp_path, text)).document.tools["Search (web)"].forbidden


def test_an_empty_file_is_not_taken_to_allow_everything(tmp_path):
    with pytest.raises(ConfigError, match="is empty"):
        load_policy(write_policy(tmp_path, "# nothing\n"))


def test_a_cycle_through_a_pattern_is_spelt_out(tmp_path):
    text = "tools:\n  a: {after: [b]}\n  b: {after: [get_x]}\n  get_*: {after: [a]}\n"
    with pytest.raises(ConfigError, match=r"policy.yaml:2: .*a after b after get_x after a"):
        load_policy(write_policy(tmp_path, text))


def test_the_signing_key_comes_from_outside_the_policy(tmp_path):
    (tmp_path / "key").write_text("secret\n")
    policy = load_policy(write_policy(tmp_path, "signing_key: {file: key}"))
    assert policy.signing_key == b"secret" and "secret" not in repr(policy)
    for source in ("hunter2", "{env: NO_SUCH_VARIABLE}", "{file: absent}", "{}"):
        with pytest.raises(ConfigError, match=r"policy.yaml:1: ") as raised:
            load_policy(write_policy(tmp_path, f"signing_key: {source}"))
        assert "hunter2" not in str(raised.value)


def test_the_fingerprint_follows_meaning_and_code(tmp_path):
    def fingerprint(text, code="def f(run): pass"):
        (tmp_path / "checks.py").write_text(code)
        return load_policy(write_policy(tmp_path, text + "python: [checks.py:f]")).fingerprint

    assert fingerprint(SKETCH) == fingerprint(SKETCH + "# a comment\n") != fingerprint(SKETCH.replace("100", "101"))
    assert fingerprint(SKETCH) != fingerprint(SKETCH, "def f(run): return False")


def test_a_tools_own_effect_outranks_a_pattern(tmp_path):
    policy = load_policy(write_policy(tmp_path, "tools: {'db_*': {effect: write}, db_get: {effect: read}}"))
    assert [policy.effect_of(name) for name in ("db_put", "db_get", "other")] == ["write", "read", None]


def test_the_published_schema_is_current():
    """To renew it, write json_schema() to that file."""
    assert json.loads((ROOT / "docs" / "policy.schema.json").read_text()) == json_schema()
