"""Anthropic's Messages API."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from otel_trajeval.judge.call import Bill, Completion, JudgeError, Prompt
from otel_trajeval.judge.providers.exchange import Endpoint, count, exchange, missing_key, unexpected_response
from otel_trajeval.model import JudgeStatus, Usage
from otel_trajeval.settings.evaluation import EvaluationSettings

if TYPE_CHECKING:
    from anthropic import Anthropic

_STOPS: dict[str, tuple[JudgeStatus, str]] = {
    "refusal": ("refusal", "the model refused to judge this run"),
    "max_tokens": ("cut_off", "the reply was cut off. Raise judge_max_tokens"),
    "model_context_window_exceeded": ("cut_off", "the model's context window was full. Lower budget"),
}


class AnthropicModel:
    def __init__(self, settings: EvaluationSettings) -> None:
        self._settings = settings
        self._endpoint = Endpoint.of(settings, "ANTHROPIC")
        if not (self._endpoint.key or os.environ.get("ANTHROPIC_AUTH_TOKEN") or self._client.credentials):
            raise missing_key(settings, "ANTHROPIC")

    def load(self) -> None:
        _ = self._client.messages.with_streaming_response

    def ask(self, prompt: Prompt, *, deadline: float) -> Completion:
        import anthropic

        def send(timeout: float) -> Any:
            return self._client.messages.with_streaming_response.create(
                model=self._settings.judge_model,
                max_tokens=self._settings.judge_max_tokens,
                system=[{"type": "text", "text": prompt.system, "cache_control": {"type": "ephemeral"}}],
                messages=[{"role": "user", "content": prompt.user}],
                output_config={"format": {"type": "json_schema", "schema": dict(prompt.schema)}},
                timeout=timeout,
            )

        message = exchange(anthropic, self._endpoint, send, deadline)
        try:
            return _completion(message)
        except (LookupError, TypeError, AttributeError):
            raise unexpected_response() from None

    @cached_property
    def _client(self) -> "Anthropic":
        from anthropic import Anthropic

        return Anthropic(api_key=self._endpoint.key, base_url=self._endpoint.url, max_retries=0, open_telemetry=False)


def _completion(message: Any) -> Completion:
    bill, stop = _bill(message.get("usage")), message["stop_reason"]
    if stop != "end_turn":
        raise JudgeError(*_STOPS.get(stop, ("invalid_reply", f"the model stopped with {stop!s:.40}")), bill=bill)
    return Completion("".join(block["text"] for block in message["content"] if block["type"] == "text"), bill)


def _bill(usage: Any) -> Bill | None:
    read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    tokens = Usage(count(usage, "input_tokens") + read + written, count(usage, "output_tokens"))
    return Bill(tokens, read, written) if tokens.input_tokens else None
