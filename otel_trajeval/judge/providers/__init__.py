"""Models behind their makers' SDKs, which are imported on first use: each takes seconds to load."""

# The SDKs import this, and it cannot be imported once the interpreter is exiting, which is when a short script's
# only run is judged.
import concurrent.futures.thread  # noqa: F401

from otel_trajeval.judge.call import Model
from otel_trajeval.judge.providers.anthropic_model import AnthropicModel
from otel_trajeval.judge.providers.openai_model import OpenAIModel
from otel_trajeval.settings.evaluation import EvaluationSettings


def connect(settings: EvaluationSettings) -> Model:
    """The model that `settings.judge` names. Raises ConfigError when it needs a key and has none."""
    return AnthropicModel(settings) if settings.judge.startswith("anthropic:") else OpenAIModel(settings)
