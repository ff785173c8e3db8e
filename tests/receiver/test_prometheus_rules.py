"""The example alert rules, against what a real receiver exports."""

import re
import shutil
import subprocess
from typing import get_args

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from otel_trajeval.model.verdict import JudgeStatus, Outcome
from otel_trajeval.receiver.access import Reason
from tests.support.backend import eventually
from tests.support.peers import CONFIGS
from tests.support.receiver import Receiver
from tests.support.spans import agent, execute
from tests.support.webhook import WebhookServer

FILE = CONFIGS / "prometheus" / "alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(FILE.read_text())["groups"] for rule in group["rules"]}
# The values of labels that one healthy receiver does not show.
RARE = {"outcome": get_args(Outcome), "status": get_args(JudgeStatus), "reason": get_args(Reason)}


def test_every_metric_label_and_value_in_the_rules_is_exported(tmp_path, backend):
    (policy := tmp_path / "policy.yaml").write_text("tools: {wipe: {forbidden: true}}")
    flags = "--policy", policy, "--forward", backend.grpc_url
    with WebhookServer() as hook, Receiver(tmp_path, *flags, alert_webhook=hook.url) as receiver:
        receiver.send([root := agent("root"), execute("wipe", 1, root, "{}", "done")])
        receiver.post(b"not protobuf")
        eventually(lambda: receiver.metric("violating_runs_total") and receiver.metric("deliveries_total"))
        scraped = requests.get(receiver.url("/metrics"), timeout=60).text
    samples = [sample for family in text_string_to_metric_families(scraped) for sample in family.samples]

    for rule in RULES.values():
        selectors = re.findall(r"(trajeval_\w+)(?:\{(.*?)\})?", rule["expr"])
        assert selectors or rule["alert"] == "TrajevalDown"
        for name, matchers in selectors:
            series = [sample.labels for sample in samples if sample.name == name]
            assert series, name
            assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= series[0].keys()
            for label, value in re.findall(r'(\w+)!?="(\w+)"', matchers):
                assert value in {*RARE.get(label, ()), *(labels[label] for labels in series)}


VERDICTS = 'trajeval_verdicts_total{service="shop",outcome="%s"}'
# For each rule, a series with values that leave it quiet and values that fire it at minute 40, and the alert's labels.
CASES = {
    "AgentRunsFailing": (VERDICTS % "fail", "0+1x40", "0+5x40", {"service": "shop"}),
    "AgentBrokePolicy": ('trajeval_violating_runs_total{service="shop"}', "1x40", "_x38 1 1 1", {"service": "shop"}),
    "AgentRunsNotEvaluated": (VERDICTS % "not_evaluated", "0+1x40", "0+5x40", {"service": "shop"}),
    "TrajevalDown": ('up{job="trajeval"}', "1x40", "0x40", {"job": "trajeval"}),
    "TrajevalSpansDelayed": ('trajeval_queue_age_seconds{queue="traces"}', "2x40", "0+60x40", {"queue": "traces"}),
    "TrajevalSpoolFull": ('trajeval_refused_requests_total{reason="spool"}', "3x40", "0+1x40", {"reason": "spool"}),
    "TrajevalSpendCapReached": (
        'trajeval_judgements_total{status="spend_refused"}', "3x40", "0+1x40", {"status": "spend_refused"}
    ),
    "TrajevalDeliveriesLost": ('trajeval_deliveries_total{result="lost"}', "0x40", "0+1x40", {"result": "lost"}),
}  # fmt: skip


@pytest.mark.backends
def test_prometheus_fires_each_rule_on_its_fault_and_only_then(tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on the PATH. Debian has it in the package prometheus")
    assert CASES.keys() == RULES.keys()
    tests = []
    for name, (series, quiet, faulty, labels) in CASES.items():
        alert = {"alertname": name, "alertstate": "firing"} | RULES[name]["labels"] | labels
        fired = {"labels": "ALERTS{" + ",".join(f'{key}="{value}"' for key, value in alert.items()) + "}", "value": 1}
        for values, expected in ((quiet, []), (faulty, [fired])):
            inputs = [{"series": series, "values": values}, {"series": VERDICTS % "pass", "values": "0+10x40"}]
            query = {"expr": f'ALERTS{{alertname="{name}"}}', "eval_time": "40m", "exp_samples": expected}
            tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [query]})
    (plan := tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(FILE)], "tests": tests}))

    done = subprocess.run(["promtool", "test", "rules", plan], capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
