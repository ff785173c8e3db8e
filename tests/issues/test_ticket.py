"""`trajeval issues show --format markdown`."""

from markdown_it import MarkdownIt

from tests.support.command import trajeval
from tests.support.refund_issue import make_issue, refund


def test_a_ticket_has_the_cause_the_fix_and_three_examples_and_no_text_leaves_its_fence(tmp_path):
    planted = "PLANTED\n```\n`````\r~~~\n# PLANTED <img src=x> @team \x1b[2J\u2028```"
    failed = [refund(f"bad-{n}", looks=False, request=planted) for n in range(5)]
    issue = make_issue(tmp_path, failed, title="PLANTED ``` [link](http://a.example)")
    text = trajeval("issues", "show", tmp_path, issue, "--format", "markdown").stdout

    tokens = MarkdownIt().parse(text)
    cause, fix, *examples = [token.content for token in tokens if token.type == "fence"]
    assert "[link]" in cause and "Look it up first." in fix
    assert [example.split("\n")[0] for example in examples] == ["run: bad-4", "run: bad-3", "run: bad-2"]
    assert all("@team" in example and '"amount": 20' in example for example in examples)
    assert not any("PLANTED" in token.content for token in tokens if token.type != "fence") and "\x1b" not in text
