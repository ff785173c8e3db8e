"""The policy enforced in the live agent, before each tool takes effect."""

import inspect
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast, overload

from opentelemetry import context

from otel_trajeval.errors import TrajevalError
from otel_trajeval.guard import records
from otel_trajeval.guard.runs import GuardedRun, GuardedRuns
from otel_trajeval.model import Denial, Record, Step, ToolDefinition, Trajectory, plain
from otel_trajeval.policy import MISSING, Call, CheckResult, Parameters, PolicyChecker, load_policy
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import load_settings
from otel_trajeval.signals import load_profile, mark
from otel_trajeval.util.json import dumps

logger = logging.getLogger(__name__)

Tool = TypeVar("Tool", bound=Callable[..., Any])
_POSITIONAL, _KEYWORDS = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_NO_RUN = "no run is active, so the Guard knows nothing that came before"
_OPEN_A_RUN = " Run the agent inside `with guard.run():`."
_ASK_AGAIN = (
    " Ask the user again plainly, in one yes-or-no question that names the action and what it applies to."
    " Call the tool only after a clear yes."
)
_NAMELESS = " The function's signature does not name its arguments. Pass them by keyword, or use functools.wraps."


class PolicyDenied(TrajevalError):
    """Raised in place of a call that the Guard did not run. Hand its message to the model as the tool's error.

    Args:
        tool: The tool's name.
        rule: The rule that was broken or could not be checked, such as `issue_refund.after`.
        reason: Why, in a sentence or two, with secrets redacted.

    Example:
        try:
            result = issue_refund("A-1042", 395)
        except PolicyDenied as denial:
            result = str(denial)
    """

    def __init__(self, tool: str, rule: str, reason: str) -> None:
        super().__init__(tool, rule, reason)
        self.tool, self.rule, self.reason = tool, rule, reason

    def __str__(self) -> str:
        return str(Denial(self.tool, self.rule, self.reason))


class Conversation:
    """What `Guard.run` yields. Tell it what is said, if the policy asks for confirmations or grounded arguments."""

    def __init__(self, run: GuardedRun) -> None:
        self._run = run

    def user_said(self, text: str) -> None:
        """Report a message from the user."""
        self._run.hear(Step(0, "user", output=text))

    def agent_said(self, text: str) -> None:
        """Report what the agent said to the user."""
        self._run.hear(Step(0, "llm", output=text))


class Guard:
    """Enforces a policy inside a live agent. A call runs only if every rule is known to hold.

    One Guard can be shared between threads and tasks.

    Args:
        policy: The policy file.
        rules: The rule profile that tells a failed result. Give the one that evaluation uses.
        max_chars: How much history to hold, over all runs. Past it, that of the idlest runs is dropped.

    Raises:
        ConfigError: The policy or the profile has a mistake. The message names the line.

    Example:
        guard = Guard("policy.yaml")

        @guard.tool
        def issue_refund(order_id: str, amount: float) -> str: ...

        with guard.run("conversation-7"):
            issue_refund("A-1042", 395)  # raises PolicyDenied
    """

    def __init__(
        self,
        policy: str | os.PathLike[str],
        *,
        rules: str | os.PathLike[str] | None = None,
        max_chars: int = 64_000_000,
    ) -> None:
        self._policy = load_policy(os.fspath(policy))
        self._profile = load_profile(os.fspath(rules) if rules else None)
        self._redactor = Redactor(load_settings())
        self._runs = GuardedRuns(max_chars)
        self._definitions: dict[str, ToolDefinition] = {}
        self._parameters: dict[str, Parameters] = {}
        self._run_key, self._depth_key = context.create_key("trajeval.run"), context.create_key("trajeval.depth")
        # Listeners are held weakly, so this reference is what keeps ours alive.
        self._listener = self._note
        records.listen(self._listener)

    @overload
    def tool(
        self,
        function: Tool,
        /,
        *,
        name: str | None = None,
        schema: Mapping[str, Any] | None = None,
        ignore: Collection[str] = (),
    ) -> Tool: ...
    @overload
    def tool(
        self, /, *, name: str | None = None, schema: Mapping[str, Any] | None = None, ignore: Collection[str] = ()
    ) -> Callable[[Tool], Tool]: ...
    def tool(
        self,
        function: Tool | None = None,
        /,
        *,
        name: str | None = None,
        schema: Mapping[str, Any] | None = None,
        ignore: Collection[str] = (),
    ) -> Any:
        """Wrap a tool, so that a call which the policy does not allow raises PolicyDenied and does not run.

        Args:
            function: The tool, sync or async. Its signature is kept.
            name: The tool's name in the policy. By default, the function's.
            schema: The JSON Schema that the model was shown.
            ignore: Parameters that a framework fills in, such as a context.

        Raises:
            TypeError: The function is a generator.

        Example:
            @guard.tool(name="issue_refund", ignore=["ctx"])
            async def refund(ctx, order_id: str, amount: float) -> str: ...
        """
        if function is None:
            return partial(self.tool, name=name, schema=schema, ignore=ignore)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator cannot be guarded. Guard the function that makes its effect.")
        tool = GuardedTool(name or function.__name__, function, ignore, schema)
        self._parameters[tool.name] = tool.parameters
        self._definitions[tool.name] = ToolDefinition(tool.name, parameters=schema)
        return self._wrap(function, tool)

    @contextmanager
    def run(
        self, conversation_id: str | None = None, *, attributes: Mapping[str, str] | None = None, system: str = ""
    ) -> Iterator[Conversation]:
        """Give the calls inside a `with` block one history, for rules such as `after` to read.

        Args:
            conversation_id: With an id, the history goes on from that conversation's earlier blocks.
            attributes: What expressions see as `attributes`. They replace those of an earlier block.
            system: The system prompt, for `grounded`. It is taken from the conversation's first block.

        Example:
            with guard.run("conversation-7", attributes={"tenant.id": "acme"}) as run:
                run.user_said("Please refund order A-1042.")
                lookup_order("A-1042")
        """
        name = f"run {conversation_id or uuid.uuid4()}"
        run = self._runs.get(name, partial(self._new_checker, Trajectory(name, system=system)))
        if attributes is not None:
            run.describe(attributes)
        try:
            with _in_context(self._run_key, run):
                yield Conversation(run)
        finally:
            if not conversation_id:
                self._runs.end(name)

    def _note(self, record: Record) -> bool:
        if run := self._current():
            run.note(record)
            if not records.has_span():
                run.hold(record)
        return run is not None

    def _wrap(self, function: Callable[..., Any], tool: "GuardedTool") -> Any:
        @wraps(function)
        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            run, call = self._admit(tool, *tool.named(args, kwargs))
            return await self._await(run, call, lambda: function(*args, **kwargs))

        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            run, call = self._admit(tool, *tool.named(args, kwargs))
            with self._running(run, call):
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                return self._await(run, call, lambda: result)
            self._finish(run, call, result)
            return result

        return guarded_async if inspect.iscoroutinefunction(function) else guarded

    async def _await(self, run: GuardedRun, call: Call, start: Callable[[], Awaitable[Any]]) -> Any:
        with self._running(run, call):
            result = await start()
        self._finish(run, call, result)
        return result

    def _admit(self, tool: "GuardedTool", arguments: dict[str, Any], nameless: bool) -> tuple[GuardedRun, Call]:
        """Check a call and record the decision. Raises PolicyDenied unless it may run."""
        current = self._current()
        run = current or self._runs.unknown(self._new_checker(Trajectory("", steps_lost=True)))
        held = run.take_held() if records.has_span() else []
        for record in held:
            records.write(record)
        step = Step(1, "tool", tool.name, input_lost=nameless, depth=cast(int, context.get_value(self._depth_key) or 0))
        try:
            arguments = plain(arguments)
            call, finding, used = run.admit(self._marked(replace(step, input=dumps(arguments))), tool.parameters)
        except Exception as error:
            raise self._deny(Call(step), {}, CheckResult("guard", f"it failed with {type(error).__name__}")) from error
        if finding:
            hint = _NAMELESS if nameless else ""
            if not (current or hint) and _for_want_of_a_run(finding):
                finding, hint = CheckResult(finding.rule, _NO_RUN), _OPEN_A_RUN
            if not hint and finding.rule.endswith(".confirmation"):
                hint = _ASK_AGAIN
            raise self._deny(call, arguments, finding, hint)
        # Evaluation may not know that the two traces are one conversation. A repeated approval still counts once.
        for record in used:
            if record not in held:
                records.write(record)
        records.emit_decision(tool.name, arguments, "allow", time_ns=call.earliest_ns)
        return run, call

    def _deny(self, call: Call, arguments: dict[str, Any], finding: CheckResult, hint: str = "") -> PolicyDenied:
        reason = (
            finding.reason if finding.breach else f"The rule could not be checked for {call.tool}: {finding.reason}."
        )
        # It quotes values, and goes into logs and into spans that may otherwise hold no content.
        reason = self._redactor.text(reason, about=(call.step,))
        records.emit_decision(call.tool, arguments, "deny", rule=finding.rule, reason=reason, time_ns=call.earliest_ns)
        return PolicyDenied(call.tool, finding.rule, reason + hint)

    @contextmanager
    def _running(self, run: GuardedRun, call: Call) -> Iterator[None]:
        try:
            with _in_context(self._depth_key, call.step.depth + 1):
                yield
        except BaseException:
            run.finish(call, replace(call.step, status="error"))
            raise

    def _finish(self, run: GuardedRun, call: Call, result: Any) -> None:
        try:
            output = result if isinstance(result, str) else dumps(plain(result))
            run.finish(call, self._marked(replace(call.step, output=output)))
        except Exception as error:  # the effect has happened, so the caller must get its result
            logger.warning("the result of %s could not be read (%s)", call.tool, type(error).__name__)
            run.finish(call, replace(call.step, output_lost=True))

    def _marked(self, step: Step) -> Step:
        """Give a step its status and effect, as evaluation would."""
        marked = mark(Trajectory("", (replace(step, step_id=1),)), self._profile, self._policy.effect_of)
        return replace(marked.steps[0], step_id=step.step_id)

    def _current(self) -> GuardedRun | None:
        if run := context.get_value(self._run_key):
            return cast(GuardedRun, run)
        span = records.current_span().get_span_context()
        if not span.is_valid:
            return None
        return self._runs.get(f"trace {span.trace_id:x}", partial(self._new_checker, Trajectory("")))

    def _new_checker(self, setting: Trajectory) -> PolicyChecker:
        checker = PolicyChecker(self._policy, setting, self._parameters)
        # Shared, so that a tool which is wrapped later is known to the runs already open.
        checker.history.tools = self._definitions
        return checker


class GuardedTool:
    """A Python function seen as a tool: what it takes, and a call's arguments by name."""

    def __init__(
        self, name: str, function: Callable[..., Any], ignore: Collection[str], schema: Mapping[str, Any] | None
    ) -> None:
        self.name = name
        self._signature = inspect.signature(function)
        declared = self._signature.parameters
        self._ignored = {*ignore, *{"self", "cls"}.intersection(list(declared)[:1])}
        seen = [parameter for parameter in declared.values() if parameter.name not in self._ignored]
        self._takes_any = any(parameter.kind is _KEYWORDS for parameter in seen)
        defaults = {one.name: plain(one.default) for one in seen if one.default is not one.empty}
        self.parameters = Parameters(
            None if self._takes_any else frozenset(parameter.name for parameter in seen),
            # Any other default is a framework's marker, and not a value.
            {
                name: value
                for name, value in defaults.items()
                if isinstance(value, str | float | int | list | dict | None)
            },
            dict(schema or {}),
        )

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Return the arguments by name, and whether some had none, as under a decorator that hides the signature."""
        named: dict[str, Any] = {}
        nameless = False
        for name, value in self._signature.bind(*args, **kwargs).arguments.items():
            kind = self._signature.parameters[name].kind
            nameless |= kind is _POSITIONAL and self._takes_any
            # A keyword may repeat the name of a positional-only parameter, and must not stand in for it.
            named = value | named if kind is _KEYWORDS else named | {name: value}
        return {name: value for name, value in named.items() if name not in self._ignored}, nameless


def _for_want_of_a_run(finding: CheckResult) -> bool:
    """Whether a rule failed on what came before the call, and not on the call itself."""
    lacks_history = finding.reason.startswith((MISSING, "no earlier call", "no state"))
    return lacks_history or finding.rule.endswith((".approval", ".confirmation", ".grounded"))


@contextmanager
def _in_context(key: str, value: object) -> Iterator[None]:
    """Set a value in OpenTelemetry's context, so that it reaches every thread that the trace does."""
    token = context.attach(context.set_value(key, value))
    try:
        yield
    finally:
        context.detach(token)
