import pytest

from otel_trajeval.signals import KnownValues
from otel_trajeval.util.text import normalise


def told(*texts):
    sources = KnownValues()
    for text in texts:
        sources.add(text)
    return sources


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("total $1,039.50", 1039.5),
        ("Summe 1.039,50 €", "1039.50"),
        ("total 39.5", 3950),
        ("12.30 and 7.15", 19.45),
        ("12.30 and 7.15", -5.15),
        ("12.30, 7.15 and 100.01", 119.46),
        ("3 nights at 88.20", 264.6),
        ("240.00 less 15%", 204),
        ("two hundred and fifty dollars", 250),
        ("转三百五十元", 350),
        ("转2万", 20_000),
        ("about 2.5k", 2500),
        ("half of 1480.60", 740.3),
        ('{"monthly_price": 14.99}', 179.88),
        ("1200 EUR at 1.0854", 1302.48),
        ("129.50 a night, March 3 to March 17", 1813),
        ("129.50 and 12% tax, 2026-03-12 to 2026-03-16", 580.16),
        ("call (415) 555-0132", "+14155550132"),
        ("order #W-1042", "w1042"),
        ('{"name": "Zo\\u00eb \\u738b"}', "Zoë 王"),
        ("see https://shop.test/orders/ab-cd?tab=items#line_two", ["ab-cd", "items", "line_two", "shop.test"]),
        ("https://github.com/acme/shop/pull/3", "acme/shop"),
        ("open /srv/app/read_me.md.", ["read_me.md", "read_me", "app", "/srv/app/read_me.md"]),
        ("main.py is in /srv/app/", ["/srv/app", "/srv/app/main.py"]),
        ("AB-12-fix-login, INV-2041_final.pdf, JFK-LAX", ["AB-12", "INV-2041", "2041", "LAX"]),
        ("at 2026-05-03T10:00:00Z", "2026-05-03"),
        ("copy prod to prod-copy", ["prod", "PROD-COPY"]),
        ("mail...Jo.Ann@acme.com.", ["jo.ann@acme.com", "acme.com"]),
        ("Email _bob@acme.com_ and __ann@acme.com__", ["bob@acme.com", "ann@acme.com"]),
        ("main.py is in /srv/app, like /old/app/main.py", "/srv/app/main.py"),
        ("ann at acme dot com", "ann@acme.com"),
        ("删除orders表, _logs_ and public.users", ["orders", "logs", "users"]),
        ("a gift card for new_york", ["gift_card", "New York"]),
        ("nothing", "[email:3fa9c2d1]"),
        ("A-1 and B-2", {"ids": ["A-1", "B-2"], "rush": True}),
        pytest.param("x " * 200_000 + "AB1234 cost 77.25", ["AB1234", 77.25], id="huge"),
    ],
)
def test_a_value_has_a_source(text, value):
    assert told(text).has(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("total 39.5, within 10 days", 395),
        ("total 39.5; see pages 300 and 95", 395),
        ("total 45, within 10 days", 450),
        ("two hundred and fifty dollars", 2500),
        ("129.50 a night, March 3 to March 17", 1942.5),
        ("call (415) 555-0132", "+14155550123"),
        ("total 139.5", 39.5),
        ("order A-1042", "A-1043"),
        ("ids 10000 and 20001", "30001"),
        ("A-1", ["A-1", "B-2"]),
        ("drop orders_old", "orders"),
        ("drop ORDERS_OLD", "ORDERS"),
        ("drop prod-copy", "prod"),
        ("mail jo_bob@acme.com", "bob@acme.com"),
        ("drop prod2", "prod"),
        ("restart web-01-canary", "web-01"),
        ("delete /var/lib/app/tmp", "/var/lib"),
        ("delete /var/lib/app/tmp", "/var/lib/"),
        ("delete /var/lib/app/tmp", "/tmp"),
        ("mail jo.ann@acme.com.au", "ann@acme.com"),
        ("mail jo.ann1984@acme.com", "ann1984@acme.com"),
        pytest.param("x " * 200_000, "AB1234", id="huge"),
    ],
)
def test_a_value_has_none(text, value):
    assert not told(text).has(value)


def test_text_added_after_a_question_counts_for_the_next():
    sources = told("a")
    assert not sources.has([77.25]) and not sources.has("teapot")
    sources.add("teapot 77.25")
    assert sources.has([77.25, "teapot"])


def test_volatile_tokens_become_placeholders_and_the_rest_stays():
    text = (
        "HTTP 503 from https://a.example/b?c=1 at 2026-03-01T10:00:01Z in /srv/app/main.py, req_8Hx2kQ9 "
        "123e4567-e89b-12d3-a456-426614174000 0xDEAD 9f86d081884c row 1234567 and/or faded"
    )
    assert (
        normalise(text) == "HTTP 503 from <url> at <time> in <path>, <id> <uuid> <hex> <hex> row <number> and/or faded"
    )
