"""Langfuse's real SDK traces an agent and reads the verdict back. The server is scripted, since it needs Docker."""

import json
import subprocess

import pytest

from tests.frameworks.traced_agents import environment
from tests.support.langfuse_server import KEYS, LangfuseServer
from tests.support.paths import ROOT
from tests.support.pulling import assert_same_as_file, diagnosed
from tests.support.refund_model import refund_model
from tests.support.servers import MLFLOW

pytestmark = pytest.mark.servers

# The SDK's types check the scripted server's answers, and the scores that it was sent, against the API definition.
READ_BACK = """
import json, sys
from langfuse import get_client
from langfuse.api import CreateScoreRequest

api = get_client().api
assert api.observations.get_many(trace_id=sys.argv[1], fields="core,basic,io,metadata,model,usage").data
for sent in json.load(sys.stdin):
    CreateScoreRequest(**sent)
scores = api.scores.get_many(trace_id=sys.argv[1], fields="details,subject").data
print(json.dumps({score.name: [score.value, score.subject.id, score.environment] for score in scores}))
"""


@pytest.mark.parametrize("style", ["graph", "loop"])
def test_an_agent_traced_by_the_sdk_is_diagnosed_as_from_a_file_and_gets_scores(style, tmp_path, monkeypatch):
    with LangfuseServer() as server, refund_model() as model:
        own = KEYS | {"LANGFUSE_BASE_URL": server.url, "LANGFUSE_TRACING_ENVIRONMENT": "production"}
        for name, value in own.items():
            monkeypatch.setenv(name, value)
        env = environment(server.url, server.url) | own
        del env["LANGFUSE_OTEL_TRACES_EXPORT_PATH"]
        agent = [MLFLOW.python, "-m", "tests.frameworks.traced_agents", "langfuse", style, model]
        subprocess.run(agent, env=env, cwd=ROOT, check=True, timeout=600)

        verdict = assert_same_as_file(server.address, server.spans, tmp_path)
        first, written = diagnosed(server.address, "--write-back"), list(server.scores)
        assert (diagnosed(server.address, "--write-back"), server.scores) == (first, written)
        command = [MLFLOW.python, "-c", READ_BACK, verdict["trace_id"]]
        scores = json.loads(subprocess.check_output(command, input=json.dumps(written).encode(), env=env, timeout=600))

    assert scores["trajeval.outcome"] == ["fail", verdict["trace_id"], "production"]
    assert scores["trajeval.failure"] == ["invented_information", verdict["failure_steps"][0]["span_id"], "production"]
