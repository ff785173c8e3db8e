"""A rule is added to a person's policy file, and all else in it stays."""

import difflib
import json

import pytest

from otel_trajeval import ConfigError
from otel_trajeval.issues.policy_edit import NewRule, PolicyText
from otel_trajeval.issues.rule_prompt import EXAMPLE
from otel_trajeval.policy import load_policy
from tests.support.paths import ROOT

RULE = """
tools:
  refund:
    conditions: {looked: "called('lookup', {id: args.id})"}
required: [log]
"""
LAYOUTS = [
    "",
    "# only a comment",
    "tools:\n    refund:\n        after: [login]  # why\n\n# about the budget\nbudget: {retries: 2}\n",
    "tools:\n  refund:\n    conditions:\n      small: >-\n        args.amount <\n        `5`\n\n"
    "  other: {}\nrequired:\n- a # b\n",
    "tools:\n  refund:\n    conditions:\n      small: >-\n        args.amount < `5`\nrequired:\n  - a",
    "tools: {refund: {conditions: {}}, other: {forbidden: true}}  # für alle\nrequired: [a,]\n",
    '{\n  "tools": {"other": {"forbidden": true}}\n}\n',
    "---\ntools:\n  a: &same {forbidden: true}\n  b: *same\n...\n",
    "  max_depth: 3",
]


def add(path, rule=RULE):
    PolicyText.read(path).with_rule(NewRule.parse(rule)).save()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_file_only_gains_text_in_its_own_encoding(tmp_path, layout, encoding, newline):
    path, before = tmp_path / "policy.yaml", layout.replace("\n", newline)
    path.write_bytes(before.encode(encoding))
    had = PolicyText.read(path).document.rule_names(None)
    add(path)
    after = path.read_bytes().decode(encoding)
    assert path.read_bytes() == after.encode(encoding)
    remaining = iter(after)
    assert all(character in remaining for character in before)
    assert "\r\n" not in before or "\n" not in after.replace("\r\n", "")
    assert set(load_policy(path).document.rule_names(None)) == {*had, "refund.conditions.looked", "required.log"}


def test_a_policy_in_json_stays_json(tmp_path):
    (path := tmp_path / "policy.json").write_text(LAYOUTS[6])
    add(path)
    assert json.loads(path.read_text())["required"] == ["log"]


def test_a_rule_goes_above_the_next_keys_comment(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(LAYOUTS[2])
    add(path, "tools: {refund: {confirmation: true}}")
    assert path.read_text() == LAYOUTS[2].replace("# why\n", "# why\n        confirmation: true\n")


def test_the_prompts_example_can_be_added_to_a_whole_policy_without_importing_its_checks(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(before := (ROOT / "examples/policies/tau_retail.yaml").read_text())
    add(path, EXAMPLE)
    assert {line[0] for line in difflib.ndiff(before.splitlines(), path.read_text().splitlines())} == {" ", "+"}


def test_a_link_and_permissions_stay(tmp_path):
    real, link = tmp_path / "real.yaml", tmp_path / "policy.yaml"
    real.write_text("max_depth: 3\n")
    real.chmod(0o640)
    link.symlink_to(real)
    add(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, "looked" in real.read_text()) == (True, 0o640, True)
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ("python: ['os:abort']", "python cannot be proposed"),
        ("tools: {a: {forbidden: true, python: ['evil.py:f']}}", "tools.a.python cannot"),
        ("signing_key: {file: key.txt}", "signing_key cannot"),
        ("consent: '.*'", "consent cannot"),
        ("cases: {'*': {required: []}}", "cases cannot"),
        ("end_states: {any: {'`1`': 1}}", "end_states cannot"),
        ("tools: {a: {effect: read}}", "effect cannot"),
        ("!!python/object/apply:os.getcwd []", "not valid YAML"),
        ("tools: {a: {forbidden: false}}", "forbids nothing"),
        ("tools: {a: {conditions: {x: 'amount > 5'}}}", "JMESPath"),
        ('tools: {"a\\u202e": {forbidden: true}}', "would not see"),
        ("required: [" + "a, " * 2000 + "]", "longer than"),
        ("conditions: {2026-01-01: x}", "a date"),
        ("just words", "expected keys"),
    ],
    ids=lambda value: value[:24],
)
def test_a_rule_that_could_load_read_or_loosen_anything_is_refused(rule, problem):
    with pytest.raises(ConfigError, match=problem):
        NewRule.parse(rule)


@pytest.mark.parametrize(
    ("policy", "rule", "problem"),
    [
        ("tools: {a: {arguments: {n: {maximum: 1}}}}", "tools: {a: {arguments: {n: {maximum: 9}}}}", "already has"),
        ("allowed: [a]", "allowed: ['*']", "already has"),
        ("tools: {a: {idempotent: false}}", "tools: {a: {idempotency_key: k}}", "already has"),
        ("tools: {a: {forbidden: true}}", "tools: {a: {forbidden: false, after: [b]}}", "already sets"),
        ("tools: {a: {after: [b]}}", "tools: {b: {after: [a]}}", "cycle"),
        ("tools:\n  a: &x\n    after: [c]\n  b: *x\n", "tools: {b: {forbidden: true}}", "anchor"),
        (
            "tools:\n  a: &x {conditions: {p: args.p}}\n  b:\n    <<: *x\n",
            "tools: {b: {conditions: {q: args.q}}}",
            "anchor",
        ),
    ],
)
def test_no_rule_of_the_policy_is_changed(tmp_path, policy, rule, problem):
    path = tmp_path / "policy.yaml"
    path.write_text(policy)
    with pytest.raises(ConfigError, match=problem):
        add(path, rule)
    assert path.read_text() == policy
