import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from otel_trajeval.ingest import read_chat_log
from otel_trajeval.model import Record, RuleMatch, ToolDefinition, arguments_digest, fingerprints_of
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import PrivacySettings
from otel_trajeval.util.json import dumps
from otel_trajeval.util.text import has_placeholder, one_line
from tests.support.paths import SHARED, needs_shared
from tests.support.runs import llm, run, tool, user

REDACTOR = Redactor(PrivacySettings())
KEY = "sk-" + "ant-api03-Zq7Lm2Xv9Rt4Bn8Kc1Wd5Hs"
CARD = "4111111111111111"
PEM = "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEowIBAAKCAQEA7bq98s1\nq0zZ1Lk3\n-----END RSA PRIVATE KEY-----"

SECRETS = [
    ("key", "use {} for it", KEY),
    ("key", "first\n{}", "AKIA" + "IOSFODNN7EXAMPLE"),
    ("key", "the file: {} ends", PEM),
    ("key", "cut: {}", PEM[:55]),
    ("key", "X-Api-Key: {}", "9f8e7d6c5b4a3210"),
    ("key", '{{"client_secret": "{}"}}', "onlylowercase"),
    ("token", "{} expired", "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"),
    ("token", "jwt {}", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.c2lnbmF0dXJl"),
    ("token", "Authorization: Bearer {}", "abc123def456"),
    ("token", "Authorization: Basic {}", "dXNlcjpwYXNz"),
    ("token", "https://a.io/?access_token={}&page=2", "a1b2c3d4e5"),
    ("token", "export DEPLOY_TOKEN={}", "a1b2c3d4e5"),
    ("password", "my password is {}.", "hunter2"),
    ("password", "Password: {}", "Tr0ub4dor&3"),
    ("password", "DB_PASSWORD={} ./run", "Tr0ub4dor&3"),
    ("password", "Server=db;Pwd={};Port=1", "s3cret"),
    ("password", "postgres://app:{}@db.example.com/main", "s3cr3t"),
    ("password", '{{"new_password": "{}"}}', "correct horse"),
    ("password", "login(password='{}')", "swordfish"),
    ("password", "<password>{}</password>", "swordfish"),
    ("password", "curl -s -u ann:{} localhost", "s3cr3t"),
    ("password", '{{"env": [{{"name": "DB_PASSWORD", "value": "{}"}}, {{"name": "A", "value": "b"}}]}}', "swordfish"),
    ("password", '{{\n  "Name": "/prod/db/password",\n  "Type": "String",\n  "Value": "{}"\n}}', "s3cr3t"),
    ("password", '{{"value": "{}", "key": "DB_PASSWORD"}}', "swordfish"),
    ("password", '{{"ParameterKey": "DBPassword", "ParameterValue": "{}"}}', "swordfish"),
    ("password", "set_secret(key='DB_PASSWORD', value='{}')", "swordfish"),
    ("password", '<input type="password" value="{}">', "swordfish"),
    ("password", "put-parameter --name /db/password --type String --value {} --overwrite", "s3cr3t"),
    ("password", '{{"name": "CARD_PIN", "value": "{}"}}', "4821"),
    ("token", "env:\n- name: API_TOKEN\n  value: {}\n- name: HOST\n  value: db-1.internal", "a1b2c3d4e5"),
    ("key", '{{"Name": "/prod/db", "Type": "SecureString", "Value": "{}"}}', "swordfish"),
    ("key", '{{"SecretString": "{}"}}', "onlylowercase"),
    ("key", "create-secret --secret-string {}", "a1b2c3d4e5"),
    ("key", "A=1\nSTRIPE_KEY={}\nB=2", "9f8e7d6c5b4a39281706f5e4"),
    ("key", "CACHE_KEY=a MAPS_KEY={}", "9f8e7d6c5b4a39281706f5e4"),
    ("phone", "phone: {{value: {}}}", "4155550188"),
    ("key", "- name: MAPS_KEY\n  value: {}", "Zq7Lm2Xv9Rt4Bn8K/c1Wd5Hs=="),
    ("password", "exp 12/28 cvv {};", "9173"),
    ("password", "with PIN {}.", "4821"),
    ("password", "Your PIN was changed to {}.", "4821"),
    ("password", '["tool", "--password", "{}", "db"]', "swordfish"),
    ("token", "['tool', '--auth-token', '{}']", "a1b2c3d4e5"),
    ("password", "mysql -u root -p{} db", "swordfish"),
    ("password", "mysqldump shop -h db --user=root -p'{}' > shop.sql", "correct horse"),
    ("password", '["mysql", "-u", "root", "-p{}"]', "s3cr3t"),
    ("password", "sshpass -p {} ssh -p 2222 host", "s3cr3t"),
    ("password", "Password reset to {}", "Bq71-zzmQ7"),
    ("password", "The password for ann has been changed to {}.", "Bq71-zzmQ7"),
    ("email", "Send a password reset to {}.", "ann@example.com"),
    ("phone", '{{"phones": ["{}"]}}', "0171 2345678"),
    ("phone", '{{"phone": {{"id": "4107812777", "number": "{}"}}}}', "0151 7654321"),
    ("phone", '{{"phoneNumbers": [{{"type": "home", "value": "{}"}}]}}', "0151 7654321"),
    ("phone", '{{"field": "phone", "value": "{}"}}', "0151 7654321"),
    ("email", "Write to\n{}.", "ann.lee+x@mail.example.co.uk"),
    ("phone", "on {}, please", "+44 20 7946 0958"),
    ("phone", "on {}", "+14155550132"),
    ("phone", "on {}", "(415) 555-0132"),
    ("phone", "on\n{}.", "415-555-0132"),
    ("phone", '{{"phone_number": "{}"}}', "4155550132"),
    ("card", "pay with\n{}.", CARD),
    ("card", "in 2024 {} 12 27", "4111 1111 1111 1111"),
    ("card", "amex {}", "3782-822463-10005"),
]


def said(*texts):
    return [step.output for step in REDACTOR.redact(run(*map(user, texts))).trajectory.steps]


def numbers(*texts):
    return [int(re.search(r":(\d{8})\]", text)[1]) for text in said(*texts)]


def nest(text):
    return json.dumps({"body": text})


def shape(text):
    return re.sub(r":[0-9a-f]{8}\]", "]", text)


@pytest.mark.parametrize(("kind", "template", "secret"), SECRETS)
@pytest.mark.parametrize("wrap", [str, nest, lambda text: nest(nest(nest(text)))], ids=["plain", "in_json", "nested"])
def test_a_secret_is_hidden_and_its_surroundings_are_kept(kind, template, secret, wrap):
    [redacted] = said(wrap(template.format(secret)))
    assert redacted == wrap(template.format(f"[{kind}:00000001]"))
    assert said(redacted) == [redacted]


@pytest.mark.parametrize(
    "text",
    [
        '{"item_id": "4107812777", "order_id": "#W2378156", "zip": "19122", "Smartphone": "1801728040"}',
        "credit_card_9513926 paid 1,234.56, +1234.56 and 0.4111111111111111",
        "at 2026-03-01T10:15:00+01:00, 1771237534577907 or 1751474840301046016",
        "span 4f9762ca1e03e2d2, id 550e8400-e29b-41d4-a716-446655440000, host 192.168.100.1001",
        "4111111111111112 fails its check digit; order 112-555-0132-77",
        "The password is incorrect. Reset your password today. Password: required",
        '{"max_tokens": 10000000, "next_page_token": "a1b2c3d4e5", "password": null}',
        "api_key = os.environ['KEY']; logo@2x.png; PWD=/home/app; task-management-overview-page",
        '[{"name": "DB_PASSWORD"}, {"name": "HOST", "value": "db1"}, {"name": "PASSWORD_LENGTH", "value": "12"}]',
        '[{"name": "HOST", "value": "db1"}, {"name": "DB_PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db"}}}]',
        "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      key: password\n- value: db1\n  name: HOST",
        '{"name": "DB_PASSWORD", "value": "${DB_PASSWORD}"} {"name": "max_tokens", "value": "10000000"}',
        "PRIMARY_KEY=id SORT_KEY=created_at_2024_desc S3_KEY=reports/2024/q1/summary.csv CACHE_KEY=user:1234:profile",
        "IDEMPOTENCY_KEY=550e8400-e29b-41d4-a716-446655440000 ROW_KEY=CustomerAccountNumber2",
        "GetSecretValue: AccessDeniedException; get-secret-value --query SecretString --output text",
        "mkdir -p out; mysql -u root -p shop; mysql -P3306 -p$MYSQL_PWD; mysql -V && mkdir -pv out",
        "docker run --name mysql -p3306:3306 mysql; find . -name mysql -print; install mysql then mkdir -pv out",
        '["psql", "--password", "--host", "db1"] ["psql", "--no-password", "shop"] ["password", "user_id"]',
        "You need a password reset to continue. The password is set to expire. Token set to None.",
        "Connect pin 101 to pin 1024, see CVC 22350, and give the CVV 3 times",
        '{"phones": [{"item_id": "4107812777", "serial_number": "1801728040"}], "headphones": [4107812777]}',
        '{"phone": {"price": 1299.99, "released": "2024-01-15"}, "orders": [4107812777]}',
        '{"phone": {"model": "Pixel", "value": 1299000}} {"key": "require_password", "value": "enabled"}',
        "PUBLIC_KEY=MCowBQYDK2VwAyEAGb9ECWmEzf6FQbrBZ9w7 CACHE_KEY=v2a1b2c3d4e5f6a7b8c9",
        "IDEMPOTENCY_KEY=8f14e45fceea167a5a36dedd4bea2543",
        '{"name": "IDEMPOTENCY_KEY", "value": "8f14e45fceea167a5a36dedd4bea2543"}',
    ],
)
def test_ordinary_values_survive(text):
    assert REDACTOR.text(text) == text
    assert not has_placeholder(text)


def test_every_number_in_a_list_of_phones_is_hidden():
    redacted = REDACTOR.text('{"phones": ["0171 2345678", 4155550188, {"number": "030 99887766"}], "id": 4107812777}')
    assert redacted == '{"phones": ["[phone]", "[phone]", {"number": "[phone]"}], "id": 4107812777}'


def test_equal_values_match_however_they_are_spelled():
    assert numbers("4111-1111-1111-1111", "5555555555554444", CARD) == [1, 2, 1]
    assert numbers("Ann@Example.com", "bob@example.com", "ann@example.com") == [1, 2, 1]
    assert numbers("(415) 555-0132", "+1 415 555 0132", "1-415-555-0132") == [1, 1, 1]
    assert numbers("+44 20 7946 0958", "phone: 020 7946 0958") == [1, 1]
    login = json.dumps({"password": 'pä"ss\\word😀'})
    assert numbers(login, nest(login), nest(nest(login)), 'try pä"ss\\word😀', nest('try pä"ss\\word😀')) == [1] * 5


def test_phone_numbers_that_differ_only_in_their_country_differ():
    assert numbers("+44 20 7946 0958", "+1 207 946 0958") == [1, 2]


def test_a_placeholder_does_not_depend_on_the_value():
    assert said(f"pin: 4821, {CARD}") == said("pin: 9034, 5555555555554444")


def test_text_that_looks_like_a_placeholder_keeps_its_number_to_itself():
    assert numbers("a@b.io", "[email:00000001]", "c@d.io", "[email:00000003]") == [2, 1, 4, 3]


def test_a_stored_run_keeps_its_placeholders_and_loses_what_was_not_hidden_before():
    stored = run(user("[email:3fa9c2d1] [email:00000001] a@b.io"), redactions={"email": 2})
    again = REDACTOR.redact(stored).trajectory
    assert again.steps[0].output == "[email:3fa9c2d1] [email:00000001] [email:00000002]"
    assert again.redactions == {"email": 3}


def test_a_message_apart_from_its_run_takes_none_of_the_run_s_numbers():
    login = tool("login", {"password": "Xy7!plum"})
    assert REDACTOR.text("a@b.io sent Xy7!plum", about=(login,)) == "[email] sent [password]"


def test_an_agent_keeps_its_fingerprints_whatever_its_users_say():
    agent = run(user("Hi"), system="Escalate to help@shop.io", tools=(ToolDefinition("mail", "As in x@shop.io"),))
    other = replace(agent, steps=run(user("I am a@b.io")).steps)
    assert fingerprints_of(REDACTOR.redact(agent).trajectory) == fingerprints_of(REDACTOR.redact(other).trajectory)


def test_ids_that_hold_a_secret_still_tell_runs_apart_and_pair_cases():
    def ids(name, task, answer):
        redacted = REDACTOR.redact(replace(run(llm(answer)), id=name, case_id=name, task=task)).trajectory
        assert "@" not in redacted.id + redacted.case_id
        return redacted.id, redacted.case_id

    first, again = ids("a@b.io", "Refund it", "Done"), ids("a@b.io", "Refund it", "Ask c@d.io")
    other = ids("e@f.io", "Cancel it", "Done")
    assert len({first[0], again[0], other[0]}) == 3
    assert first[1] == again[1] != other[1]


@pytest.mark.parametrize("event", ["trajeval.approval", "trajeval.decision"])
def test_the_digest_of_arguments_is_hidden_where_one_of_them_is(event):
    calls = [{"pin": "4821"}, {"door": "front"}]
    records = [
        Record(event, {f"{event}.tool": "open", f"{event}.arguments_digest": arguments_digest(c)}) for c in calls
    ]
    redacted = REDACTOR.redact(run(*(tool("open", call) for call in calls), records=tuple(records))).trajectory
    digests = [record.attributes[f"{event}.arguments_digest"] for record in redacted.records]
    assert digests == ["[digest:00000001]", arguments_digest(calls[1])]


@pytest.mark.parametrize("depth", range(7))
@pytest.mark.parametrize("wrap", [json.dumps, nest, lambda text: json.dumps([1, text])])
def test_json_inside_strings_stays_valid_at_any_depth(wrap, depth):
    true = json.dumps({"note": "é\n", "cards": [int(CARD)], "pin": 482193, "password": "[1, 2]", "total": 39.5})
    text = true
    for _ in range(depth):
        text = wrap(text)
    value = json.loads(shape(said(text)[0]))
    for _ in range(depth):
        value = json.loads(value if isinstance(value, str) else value[1 if isinstance(value, list) else "body"])
    assert value == {"note": "é\n", "cards": ["[card]"], "pin": "[password]", "password": "[password]", "total": 39.5}


def test_a_secret_number_leaves_valid_json():
    redacted = REDACTOR.text(f'{{"card":{CARD},"password":123456,"amount":39.50}}')
    assert shape(redacted) == '{"card":"[card]","password":"[password]","amount":39.50}'


PIECES = [KEY, CARD, int(CARD), PEM, "password", "password: a1\\", 'token="a1b2c3d4', "é@x.io", "\n", '"', "\\", "Z9"]
TEXTS = st.lists(st.sampled_from(PIECES).map(str), max_size=4).map(" ".join)
VALUES = st.recursive(
    st.sampled_from(PIECES) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3) | inner.map(json.dumps),
    max_leaves=6,
)


def assert_still_json(true, redacted):
    if isinstance(true, str) and true.startswith(("{", "[", '"')) and not re.fullmatch(r"\[[a-z]+\]", redacted):
        try:
            value = json.loads(true)
        except ValueError:
            return
        assert_still_json(value, json.loads(redacted))
    elif isinstance(true, list):
        for pair in zip(true, redacted, strict=True):
            assert_still_json(*pair)
    elif isinstance(true, dict) and len(true) == len(redacted):
        assert_still_json(list(true.values()), list(redacted.values()))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUES)
def test_json_stays_json_and_holds_no_secret(value):
    redacted = Redactor(PrivacySettings(redact_patterns={"odd": r"Z9.{0,3}"})).text(json.dumps([value]))
    assert isinstance(json.loads(redacted), list)
    assert_still_json(json.dumps([value]), redacted)
    assert KEY not in redacted and CARD not in redacted


def test_every_string_of_a_run_is_covered():
    text = f"{KEY} {CARD}"
    trajectory = run(
        user(text),
        tool("pay", {"card": int(CARD)}, text, error=text, matches=(RuleMatch("r", "error", quote=text),)),
        llm(text),
        earlier=[user(text)],
        system=text,
        error=text,
        warnings=(text,),
        conversation_id=text,
        attributes={text: text, "db.password": "swordfish"},
        tools=(ToolDefinition("pay", text, {"default": [text]}),),
        records=(Record("trajeval.state", {"card": int(CARD), "raw": text.encode(), "json": '{"pwd":"swordfish"}'}),),
    )
    redacted = REDACTOR.redact(trajectory).trajectory
    assert not re.search(f"{KEY}|{CARD}|swordfish", dumps(redacted))
    assert redacted.redactions == {"key": 1, "card": 1, "password": 1}
    assert REDACTOR.redact(redacted).trajectory == redacted


def test_a_password_is_hidden_where_it_is_repeated_without_its_name():
    trajectory = run(user("Log in with Xy7!plum please"), tool("login", {"password": "Xy7!plum"}))
    said, call = REDACTOR.redact(trajectory).trajectory.steps
    assert said.output == f"Log in with {json.loads(call.input)['password']} please"


@pytest.mark.parametrize(
    ("quote", "expected"),
    [
        (f"use {KEY[:15]}…", "use [key]…"),
        (f"{KEY[-9:]} and", "[key] and"),
        (f"card {CARD[:10]}", "card [card]"),
        ("sent Xy7!plum", "sent [password]"),
        ("an example of it", "an example of it"),
    ],
)
def test_a_quote_that_cut_a_secret_or_lost_its_name_is_scrubbed(quote, expected):
    redaction = REDACTOR.redact(run(user(f"use {KEY} and card {CARD}, password: Xy7!plum for ann@example.com")))
    assert shape(redaction.apply({"evidence": (quote,)})["evidence"][0]) == expected


@pytest.mark.parametrize("labelled", ['"pin": 482913', "password:\t qjxzvk", '{"name": "PWD", "value": "qj xz 93"}'])
def test_no_character_of_a_secret_is_left_wherever_a_quote_is_cut(labelled):
    text = f"the first words, {labelled}\n and then the last ones"
    redaction = REDACTOR.redact(run(user(text)))
    for cut in range(16, len(text) - 16):
        for quote in (text[:cut], text[cut:], f"It said {one_line(text, cut)} twice", f"{dumps(text)[:cut]}…"):
            assert not re.search("[2-9qjxzk]|(?<!0)1", redaction.apply(quote)), quote


def test_no_digit_is_left_by_a_quote_of_one_of_many_secrets_that_are_alike():
    texts = [f'door {"x" * n} of the house has "pin": 48{n + 200}3 and is locked at night {"y" * n}' for n in range(60)]
    redaction = REDACTOR.redact(run(*map(user, texts)))
    for cut in range(16, len(texts[-1]) - 16):
        for quote in (texts[-1][:cut], texts[-1][cut:]):
            assert not re.search("[0-9]", re.sub(r"\[password:\w+\]", "", redaction.apply(quote))), quote


def test_a_quote_that_only_ends_or_starts_like_a_secret_is_kept():
    text = '2913 are in stock, "pin": 482913, and the order is number 482'
    redaction = REDACTOR.redact(run(user(text)))
    quotes = (text[:18], text[-20:], f"{text[-20:]}…")
    assert redaction.apply(quotes) == quotes


def test_kinds_can_be_chosen_and_added():
    redactor = Redactor(PrivacySettings(redact=["card"], redact_patterns={"patient": r"MRN (\d+)"}))
    assert shape(redactor.text(f"MRN 88123 a@b.io {CARD}")) == "MRN [patient] a@b.io [card]"
    assert Redactor(PrivacySettings(redact=[])).text(CARD) == CARD


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [({"a": "(?<=x)y"}, "not an RE2 expression"), ({"a": "x*"}, "empty"), ({"A b": "x"}, "lower-case")],
)
def test_a_bad_pattern_is_refused_at_start_up(patterns, cause):
    with pytest.raises(ValidationError, match=cause):
        PrivacySettings(redact_patterns=patterns)


def test_deep_nesting_and_lone_surrogates_do_not_raise():
    schema = {"a": KEY}
    for _ in range(900):
        schema = {"a": schema}
    redacted = REDACTOR.redact(run(user(f"\ud800 {KEY}"), tools=(ToolDefinition("t", "", schema),))).trajectory
    assert KEY not in dumps(redacted)


@needs_shared
def test_only_emails_are_hidden_in_the_retail_runs():
    log = json.loads((SHARED / "data/agentrx/data/tau_retail/tau_dataset_full.json").read_bytes())
    runs = read_chat_log(log, id="tau")
    assert {kind for each in runs for kind in REDACTOR.redact(each).trajectory.redactions} == {"email"}


@pytest.mark.parametrize("wrap", [str, nest, lambda text: nest(nest(text))], ids=["plain", "in_json", "nested"])
@pytest.mark.parametrize(
    "template",
    [
        "{0}\n{0}\n",
        "{0}{0}",
        "Result: {0}",
        "It gave {0}, and then {0}.",
        "```json\n{0}\n```",
        "data: {0}\n\ndata: [DONE]",
        '[INFO] a 5" disk :-[ {0}]',
        'expected "[" but got {0}',
        '{{"cut": [1, "sho\n{0}',
        '{{"rows": [{0}, {{"cut',
    ],
)
def test_json_stays_valid_wherever_it_stands_in_a_text(template, wrap):
    true = json.dumps({"pin": 1234, "cards": [int(CARD)], "password": 'a"b\\c', "total": 39.5})
    hidden = json.dumps({"pin": "[password]", "cards": ["[card]"], "password": "[password]", "total": 39.5})

    assert REDACTOR.text(wrap(template.format(true))) == wrap(template.format(hidden))


def test_json_that_is_quoted_in_a_log_line_stays_valid():
    assert REDACTOR.text("sent body=" + json.dumps('{"pin": 1234}')) == "sent body=" + json.dumps(
        '{"pin": "[password]"}'
    )


@pytest.mark.parametrize("secret", ["x[1,2]y9", "[12,34]", 'a{"b":1}c'])
def test_a_secret_that_holds_json_is_hidden_whole(secret):
    assert REDACTOR.text(f"password='{secret}' then") == "password='[password]' then"


def test_a_value_in_json_after_a_prefix_has_the_number_that_it_has_elsewhere():
    login = json.dumps({"password": 'pä"ss\\word'})

    assert numbers(f"Result: {login}", 'try pä"ss\\word') == [1, 1]
