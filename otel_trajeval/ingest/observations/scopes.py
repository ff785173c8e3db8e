"""Where in a run each observation stands: inside which agent or tool, and how deep."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from otel_trajeval.ingest.observations.observe import Observation


class Place(NamedTuple):
    scope: Observation | None = None
    """The nearest agent, tool, retrieval or guardrail around it."""
    container: Observation | None = None
    """The nearest of those that is a step."""
    agent: str | None = None
    depth: int = 0
    nesting: int = 0
    """Like `depth`, with sub-agents left out."""
    inside_agent: bool = False
    """An agent that calls a model encloses it, as opposed to a workflow that only runs agents."""


class Scopes:
    def __init__(self, observations: Sequence[Observation]) -> None:
        self._callers = _model_callers(observations)
        self.has_models = bool(self._callers)
        self._occupied = {seen.parent for seen in observations}
        self._several = len({seen.name for seen in _outermost_callers(observations, self._callers)}) > 1
        self._inside: dict[Observation | None, Place] = {None: Place()}
        for seen in observations:
            if seen in self._occupied:
                self._inside[seen] = self._place_inside(seen)

    def place_of(self, seen: Observation) -> Place:
        return self._inside.get(seen.parent) or self._inside[None]

    def is_step(self, agent: Observation) -> bool:
        """A run's only agent is the run itself. One of several, or one that nothing else describes, is a step."""
        if self._is_sub_agent(agent):
            return True
        if agent not in self._occupied:
            return bool(agent.content.outputs or agent.ending.error or agent.parent)
        return self._several and agent in self._callers

    def calls_no_model(self, agent: Observation) -> bool:
        return agent not in self._callers

    def _is_sub_agent(self, agent: Observation) -> bool:
        place = self.place_of(agent)
        return place.inside_agent or place.nesting > 0

    def _place_inside(self, seen: Observation) -> Place:
        around = self.place_of(seen)
        agent = seen.agent or around.agent
        if seen.kind == "model":
            return around
        if seen.kind != "agent":
            return Place(seen, seen, agent, around.depth + 1, around.nesting + 1, around.inside_agent)
        # A tool and the agent that it runs are one level.
        deeper = self._is_sub_agent(seen) and not (around.scope and around.scope.kind != "agent")
        container = seen if self.is_step(seen) else around.container
        inside_agent = around.inside_agent or seen in self._callers
        return Place(seen, container, agent, around.depth + deeper, around.nesting, inside_agent)


def _outermost_callers(observations: Sequence[Observation], callers: Set[Observation | None]) -> Iterator[Observation]:
    workflows: set[Observation | None] = {None}
    for seen in observations:
        if seen.kind == "agent" and seen.parent in workflows:
            if seen in callers:
                yield seen
            else:
                workflows.add(seen)


def _model_callers(observations: Sequence[Observation]) -> set[Observation | None]:
    """The agents and tools that call a model themselves. None stands for the top of the trace."""
    callers: dict[Observation | None, Observation | None] = {}
    for seen in observations:
        if seen.kind == "model":
            callers[seen] = callers.get(seen.parent, seen.parent)
    return set(callers.values())
