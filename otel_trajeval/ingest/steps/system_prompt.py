"""Which of the instructions that a run's model calls were given is its system prompt."""

from collections import Counter
from collections.abc import Mapping

from otel_trajeval.ingest.observations.observe import Observation
from otel_trajeval.ingest.steps.drafts import Draft


def take_system_prompt(replies: Mapping[Observation, Draft]) -> str:
    """The instructions that governed most of the outer calls. Any others go to the first step that had them."""
    prompts = {draft: text for seen, draft in replies.items() if (text := _instructions(seen))}
    if len(distinct := set(prompts.values())) <= 1:
        return "".join(distinct)
    depth = min(draft.depth for draft in prompts)
    [(main, _)] = Counter(text for draft, text in reversed(prompts.items()) if draft.depth == depth).most_common(1)
    shown = {main}
    for draft, text in prompts.items():
        if text not in shown and not main.startswith(text):
            shown.add(text)
            draft.input = "\n\n".join(filter(None, (f"Instructions: {text}", draft.input)))
    return main


def _instructions(seen: Observation) -> str:
    messages = [*seen.content.system, *[message for message in seen.content.inputs if message.role == "system"]]
    if len(messages) == 1:
        return messages[0].text
    return "\n\n".join(dict.fromkeys(message.text for message in messages if message.text))
