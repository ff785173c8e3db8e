"""`trajeval inspect` on a store."""

import pytest

from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, save_labels
from tests.support.command import json_lines, trajeval
from tests.support.paths import EXAMPLES
from tests.support.verdicts import failed, make_store

TRACE = EXAMPLES / "refund_agent" / "trace.jsonl"
CHAT = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'


def test_a_label_and_its_note_are_shown_with_their_run_and_end_its_review(tmp_path):
    verdicts = [failed(name, review_reasons=(f"Look at {name}.",)) for name in "abc"]
    a, b, _ = (verdict.fingerprints["run"] for verdict in verdicts)
    labels = [Label("a", False, note="[b]Wet[/b] is fine", run=a), Label("b", True, (3, 5), "misread_output", run=b)]
    store = make_store(tmp_path / "store", *verdicts)
    save_labels(store, labels, Settings())

    text = " ".join(trajeval("inspect", store, check=True).stdout.split())
    lines = trajeval("inspect", store, "--format=json", check=True).stdout

    assert "Label pass (this overrides the judge) Note [b]Wet[/b] is fine" in text
    assert "Label fail at step 3, 5 · misread_output" in text
    assert [name for name in "abc" if f"Look at {name}." in text] == ["c"]
    first, second, third = json_lines(lines)
    assert (first["label"]["note"], first["verdict"]["outcome"]) == ("[b]Wet[/b] is fine", "fail")
    assert (second["label"]["step_ids"], "label" in third) == ([3, 5], False)
    assert len(json_lines(trajeval("inspect", "-", "--format=json", input=lines, check=True).stdout)) == 3


@pytest.mark.parametrize("more", [[], ["-"]], ids=["one run", "two runs"])
def test_what_the_offline_judge_cannot_find_is_said_once(tmp_path, more):
    diagnosed = trajeval("diagnose", TRACE, *more, "--store", tmp_path, input=CHAT, check=True)
    inspected = trajeval("inspect", tmp_path, check=True)

    assert [result.stdout.count("The offline judge uses no model") for result in (diagnosed, inspected)] == [1, 1]
