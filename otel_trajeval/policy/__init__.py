"""Hard rules on what an agent may do. The same checks serve the live Guard and evaluation.

To add a rule:

1. Add its key to `schema.py`, and to `PolicyFile.rule_names` there.
2. Write its check in `call_checks.py` if it is about one call, or in `run_checks.py` if it is about the whole run.
3. List a call's check in `checker.py`, or call a run's check in `evaluation.py`.
"""

from otel_trajeval.policy.calls import Call, Parameters, matches
from otel_trajeval.policy.checker import PolicyChecker
from otel_trajeval.policy.evaluation import check
from otel_trajeval.policy.history import MISSING
from otel_trajeval.policy.loading import PolicySource, load_policy, parse_policy
from otel_trajeval.policy.results import CannotCheck, CheckResult
from otel_trajeval.policy.schema import Budget, Policy, PolicyFile, ToolRules
from otel_trajeval.policy.timeline import calls_of, events_of

__all__ = [
    "MISSING",
    "Budget",
    "Call",
    "CannotCheck",
    "CheckResult",
    "Parameters",
    "Policy",
    "PolicyChecker",
    "PolicyFile",
    "PolicySource",
    "ToolRules",
    "calls_of",
    "check",
    "events_of",
    "load_policy",
    "matches",
    "parse_policy",
]
