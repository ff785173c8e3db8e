import time
from email.utils import formatdate

import pytest

from otel_trajeval.util.http import retry_after_seconds


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), (" 1.5 ", 1.5), ("Sun, 06 Nov 1994 08:49:37 GMT", 0), ("", None), ("soon", None), ("nan", None)],
)
def test_a_wait_is_a_number_of_seconds_and_never_negative(header, seconds):
    assert retry_after_seconds(header) == seconds


def test_a_wait_may_be_given_as_a_date():
    assert retry_after_seconds(formatdate(time.time() + 3600, usegmt=True)) == pytest.approx(3600, abs=60)
