"""A run's ids reach redaction whole, however long they are."""

from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import PrivacySettings
from tests.support.spans import agent, execute, read


def read_with(attributes):
    top = agent("shop", more=attributes)
    return read(top, execute("pay", 1, top, {"id": 7}, "paid", "c1"))


def test_a_secret_far_into_an_id_is_hidden_whole():
    start = "x " * 92
    run = Redactor(PrivacySettings()).redact(read_with({"user.id": f"{start}4111111111111111 paid"})).trajectory
    assert run.attributes["user.id"] == f"{start}[card:00000001] paid"


def test_a_long_case_id_is_kept():
    case_id = "refunds/" * 40 + "late"
    assert read_with({"trajeval.case.id": case_id}).case_id == case_id
