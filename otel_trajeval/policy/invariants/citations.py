"""Whatever the agent cites must have been retrieved before."""

import re

from otel_trajeval.model import Step
from otel_trajeval.policy.document import Citations
from otel_trajeval.policy.findings import Breach, CannotCheck, shown
from otel_trajeval.policy.history import History
from otel_trajeval.policy.patterns import matches, regex
from otel_trajeval.text.jsontext import leaves, parse_or_none
from otel_trajeval.text.safe import well_formed

_TOKEN = re.compile(r"""[^\s"'<>()\[\]{},;\\]+""")
_TRAILING = ".,;:!?/*`"


class Retrieved:
    """The names by which a source can be cited: the words of its text, and its JSON values whole."""

    def __init__(self, rule: Citations) -> None:
        self._rule = rule
        self._names: set[str] = set()
        self._lost = False

    def add(self, step: Step) -> None:
        is_source = step.type == "tool" and any(matches(pattern, step.name) for pattern in self._rule.sources)
        if (is_source or step.type == "retrieval") and step.status != "error":
            self._lost |= step.output_lost
            parsed = parse_or_none(step.output)
            for key, leaf in leaves(step.output if parsed is None else parsed):
                text = str(leaf)
                self._names.update(name.rstrip(_TRAILING) for name in (key, text, *_TOKEN.findall(text)))

    def cover(self, step: Step, history: History) -> Breach | None:
        """Check that these names cover all that the step cites."""
        if step.type != "llm" or step.step_id < 0:
            return None
        for match in regex(self._rule.pattern).finditer(well_formed(step.output)):
            cited = next(filter(None, match.groups() or [match.group()]), None)
            if cited and cited.rstrip(_TRAILING) not in self._names:
                if self._lost:
                    raise CannotCheck("a retrieved source was not captured whole")
                history.require_true(cited)
                history.require_all_steps()
                return Breach(f"{shown(cited)} is cited, and was never retrieved.", layer="outcome", about=cited)
        if step.output_lost:
            raise CannotCheck("the agent's words were not captured whole")
        return None
