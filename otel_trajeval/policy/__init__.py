"""Hard checks on what an agent may do. The same ones serve the live Guard and evaluation."""

from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.evaluation import check
from otel_trajeval.policy.findings import CannotCheck
from otel_trajeval.policy.history import History
from otel_trajeval.policy.loading import load_policy
from otel_trajeval.policy.policy import Policy

__all__ = ["Call", "CannotCheck", "History", "Policy", "check", "load_policy"]
