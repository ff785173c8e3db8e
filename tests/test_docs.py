"""The manual, followed as a reader would. What needs more than this suite has is run by the suite named beside it."""

import json
import re
import shutil
import sys

import pytest

import otel_trajeval
from examples.refund_agent.scripted_model import scripted_model
from otel_trajeval.model import span as names
from scripts import settings_page
from tests.support.backend import eventually
from tests.support.manual import GETTING_STARTED, INSTALLS, PAGES, TRACE_AN_AGENT, Reader, blocks, inline_code
from tests.support.named_commands import unknown_in
from tests.support.paths import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# tests/collector/test_manual.py follows the console blocks. Text blocks are pictures, records and benchmark commands.
NOT_FOLLOWED = {
    "README.md": "console",
    "backends.md": "console",
    "production.md": "console",
    **dict.fromkeys(("jaeger.md", "langfuse.md", "mlflow.md", "phoenix.md"), "console"),
    "how-it-works.md": "text",
    "performance.md": "text",
    "write-a-policy.md": "py",  # tests/frameworks/test_guarded_agents.py runs these
}


def root_causes(reader):
    spans = list(reader.backend.spans)
    return sorted(span.name for span in spans if span.attributes.get(names.FAILURE_RANK) == 1)


def the_receiver_marks_the_example(reader):
    eventually(lambda: root_causes(reader) == ["1. invented info"])


def both_ways_mark_the_example(reader):
    eventually(lambda: root_causes(reader) == ["1. invented info", "1. policy violation"])
    assert {span.origin.resource["service.name"] for span in reader.backend.originals} == {"refund-agent"}


def the_receiver_with_a_token_marks_the_violation(reader):
    eventually(lambda: root_causes(reader) == ["1. policy violation"])
    assert (reader.folder / "verdicts" / "verdicts.sqlite").is_file()


def the_installed_dialect_is_read(reader):
    values = {"acme.step": "act", "acme.tool": "weigh", "acme.args": "{}", "acme.result": "3 kg"}
    attributes = [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]
    span = {"traceId": "1" * 32, "spanId": "1" * 16, "name": "work", "attributes": attributes}
    (reader.folder / "acme.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
    [step] = json.loads(reader.run("trajeval", "inspect", "acme.json", "--format", "json"))["steps"]
    assert (step["name"], step["output"]) == ("weigh", "3 kg")


def the_saved_run_has_its_case_and_version(reader):
    verdict = json.loads(reader.run("trajeval", "diagnose", "1.6.json", "--format", "json"))
    assert (verdict["case_id"], verdict["version"], verdict["outcome"]) == ("teapot", "1.6", "fail")


# Neither the processor nor a dialect ever raises, so an exit code alone would not show that they broke.
ENDINGS = {
    ROOT / "docs" / "guides" / "production.md": the_receiver_with_a_token_marks_the_violation,
    ROOT / "README.md": the_receiver_marks_the_example,
    ROOT / "docs" / "guides" / "gate.md": the_saved_run_has_its_case_and_version,
    GETTING_STARTED: both_ways_mark_the_example,
    ROOT / "docs" / "frameworks.md": the_installed_dialect_is_read,
}


@each_page
def test_every_command_and_snippet_runs_and_prints_what_is_shown(page, tmp_path):
    if page == TRACE_AN_AGENT:
        pytest.skip("tests/frameworks/test_guide.py follows it, with the real frameworks")
    with Reader(tmp_path) as reader:
        for language, text in blocks(page):
            if language != NOT_FOLLOWED.get(page.name):
                reader.follow(language, text)
        if page in ENDINGS:
            ENDINGS[page](reader)


@pytest.mark.install
def test_the_install_lines_of_getting_started_give_its_commands(tmp_path):
    lines = [line for _, text in blocks(GETTING_STARTED) for line in INSTALLS.findall(text)]
    uses = [
        ".venv/bin/trajeval diagnose examples/refund_agent/trace.jsonl\n",
        ".venv/bin/opentelemetry-instrument --version\n",
    ]
    with Reader(tmp_path, skip=()) as reader:
        shutil.copytree(ROOT / "otel_trajeval", tmp_path / "otel_trajeval")
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, tmp_path)
        del reader.environment["PYTHONPATH"]
        reader.follow("sh", "".join(lines + uses))
        reader.follow("output", "Root cause  Step 10 … opentelemetry-instrument")


@each_page
def test_every_command_flag_and_variable_that_is_named_exists(page):
    commands = [text for language, text in blocks(page) if language in ("sh", "console", "text")]
    lines = [*inline_code(page), *"".join(commands).replace("\\\n", "").splitlines()]
    assert [name for line in lines for name in unknown_in(line, page)] == []


@pytest.mark.parametrize(
    "line",
    [
        "trajeval diagnos",
        "trajeval serve --html",
        "rules mine --outptu x",
        "diagnos --export",
        "--tls-crt",
        "make tset",
        "python -m benchmarks.sok",
        "python -m benchmarks.soak --hours 1",
        "$ scripts/build-backend",
        "TRAJEVAL_TOKEN=x",
    ],
)
def test_a_slip_in_a_named_command_is_noticed(line):
    assert unknown_in(line, GETTING_STARTED)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "false | cat\ntrue\n"),
        ("sh", "false &\n"),
        ("python", "raise ValueError\n"),
        ("output", "never printed\n"),
    ],
)
def test_a_broken_block_is_noticed(language, text, tmp_path):
    with Reader(tmp_path) as reader, pytest.raises(AssertionError):
        reader.follow(language, text)


def test_the_example_agent_asks_a_real_model_only_when_told_to(tmp_path):
    """The stand-in for the real model refunds an amount of its own."""
    with Reader(tmp_path) as reader, scripted_model(refund=12.25) as url:
        reader.environment |= {"ANTHROPIC_API_KEY": "set for other work", "ANTHROPIC_BASE_URL": url}
        for flags in ([], ["--live"]):
            reader.run(sys.executable, "examples/refund_agent/agent.py", *flags)
            asked = any("12.25" in str(span.attributes) for span in reader.backend.spans)
            assert asked == bool(flags)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["docs/how-it-works.md", "CONTRIBUTING.md"])
def test_every_module_that_a_page_on_the_code_names_exists(page):
    named = [code for code in inline_code(ROOT / page) if code.endswith((".py", "/")) and " " not in code]
    assert named
    assert [name for name in named if not ((ROOT / "otel_trajeval" / name).exists() or (ROOT / name).exists())] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = (page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))
    assert [page for page in pages if f"({page})" not in readme] == []


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(), "run scripts/settings_page.py"


def test_every_public_name_is_there_and_listed():
    listed = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for name in otel_trajeval.__all__:
        assert getattr(otel_trajeval, name).__name__ == name
        assert f"`{name}`" in listed
