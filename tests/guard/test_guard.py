import asyncio
import contextvars
import hashlib
import hmac
import inspect
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_trajeval.guard import Guard, PolicyDenied, record_approval, record_cancellation, record_state, records
from otel_trajeval.ingest import read_spans
from otel_trajeval.model import APPROVAL, DECISION, Span, SpanEvent
from otel_trajeval.settings import load_settings
from tests.support.policies import SKETCH, checked, write_policy

APPROVED = "tools: {pay: {effect: write, approval: {by: [alice]}}}"


@pytest.fixture
def guard_of(tmp_path):
    return lambda text, **options: Guard(write_policy(tmp_path, text), **options)


def tracing():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("test"), exporter


def tools(guard, *names):
    return [guard.tool(lambda **arguments: "done", name=name) for name in names]


def denied_by(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except PolicyDenied as denial:
        return denial.rule
    return None


def test_a_call_is_denied_before_its_effect_and_the_decision_is_recorded(guard_of):
    guard, (tracer, exporter), refunds = guard_of(SKETCH), tracing(), []
    lookup, policy = tools(guard, "lookup_order", "get_policy")

    @guard.tool
    def issue_refund(amount: float, note: str = "") -> None:
        """Pay back."""
        refunds.append(amount)

    with tracer.start_as_current_span("agent"):
        assert denied_by(issue_refund, 5) == "issue_refund.after"
        lookup(), policy()
        assert denied_by(issue_refund, Decimal(395)) == "issue_refund.arguments.amount"
        issue_refund(amount=5)
    assert refunds == [5]
    results = [event.attributes["trajeval.decision.result"] for event in exporter.get_finished_spans()[0].events]
    assert results == ["deny", "allow", "allow", "deny", "allow"]
    assert str(inspect.signature(issue_refund)) == "(amount: float, note: str = '') -> None"
    assert issue_refund.__doc__ == "Pay back."


def test_with_no_span_a_run_block_holds_the_history(guard_of):
    guard = guard_of(SKETCH)
    lookup, policy, refund = tools(guard, "lookup_order", "get_policy", "issue_refund")
    with guard.run():
        lookup(), policy(), refund()
    lookup(), policy()
    with pytest.raises(PolicyDenied, match=r"issue_refund: no run is active, so .* inside `with guard\.run"):
        refund()


def test_a_call_that_is_wrong_in_itself_is_not_blamed_on_the_missing_run(guard_of):
    [refund] = tools(guard_of(SKETCH), "issue_refund")
    with pytest.raises(PolicyDenied, match=r"maximum of 100\.$"):
        refund(amount=395)


def test_an_approval_given_before_the_trace_begins_goes_on_the_next_calls_span(guard_of):
    guard, (tracer, exporter) = guard_of(APPROVED), tracing()
    [pay] = tools(guard, "pay")
    with guard.run():
        record_approval("pay", {}, approver="alice")
        with tracer.start_as_current_span("agent"):
            assert [denied_by(pay), denied_by(pay)] == [None, "pay.approval"]
    assert [event.name for event in exporter.get_finished_spans()[0].events] == [APPROVAL, DECISION, DECISION]


def test_a_record_that_nothing_keeps_is_warned_of_once(caplog):
    records._warn_of_loss.cache_clear()
    for _ in range(2):
        record_approval("pay", {}, approver="alice")
        records.record_decision("pay", {}, "deny")
    assert [message.partition(" event was dropped")[0] for message in caplog.messages] == [
        f"a {APPROVAL}",
        f"a {DECISION}",
    ]


def test_concurrent_tasks_keep_their_runs_apart_and_wait_for_prerequisites(guard_of):
    guard, (tracer, _) = guard_of("tools: {pay: {after: [login]}}"), tracing()

    @guard.tool
    async def login():
        await asyncio.sleep(0)

    @guard.tool
    async def pay():
        return "paid"

    async def agent(style):
        with tracer.start_as_current_span("agent"), suppress(PolicyDenied):
            if style == "together":
                await asyncio.gather(login(), pay())
            await (login() if style == "careful" else asyncio.sleep(0.01))
            return await pay()

    async def main():
        return await asyncio.gather(*map(agent, ["careful", "careless", "together"] * 10))

    assert inspect.iscoroutinefunction(pay)
    assert asyncio.run(main()) == ["paid", None, None] * 10


def test_one_approval_admits_one_of_many_racing_calls(guard_of):
    guard, barrier = guard_of(APPROVED), threading.Barrier(8)
    [pay] = tools(guard, "pay")

    def race():
        barrier.wait(30)
        return denied_by(pay, amount=5)

    with guard.run(), ThreadPoolExecutor(8) as pool:
        record_approval("pay", {"amount": 5}, approver="alice")
        outcomes = [pool.submit(contextvars.copy_context().run, race) for _ in range(8)]
        assert [outcome.result() for outcome in outcomes].count(None) == 1


def test_a_conversation_carries_approvals_and_confirmations_between_turns(guard_of):
    guard = guard_of("tools: {pay: {approval: {by: [alice]}, confirmation: true}}")
    [pay] = tools(guard, "pay")
    with guard.run("c1") as turn:
        record_approval("pay", {}, approver="alice")
        turn.agent_said("Shall I pay?")
        assert denied_by(pay) == "pay.confirmation"
    with guard.run("c2"):
        assert denied_by(pay) == "pay.approval"
    with guard.run("c1") as turn:
        turn.user_said("Yes")
        assert denied_by(pay) is None


def test_an_approval_signed_as_documented_is_accepted(guard_of, monkeypatch):
    monkeypatch.setenv("APPROVAL_KEY", "secret")
    guard, expiry = guard_of(APPROVED + "\nsigning_key: {env: APPROVAL_KEY}"), int(time.time()) + 600
    [pay] = tools(guard, "pay")
    digest = hashlib.sha256('{"amount":5,"to":"Zoë"}'.encode()).hexdigest()
    signature = hmac.new(b"secret", f'["a1","alice","pay","{digest}",{expiry}]'.encode(), "sha256").hexdigest()
    arguments = {"to": "Zoë", "amount": 5.0}
    with guard.run():
        record_approval("pay", arguments, approver="alice")
        assert denied_by(pay, **arguments) == "pay.approval"
        record_approval("pay", arguments, approver="alice", approval_id="a1", expires_at=expiry, signature=signature)
        record_approval("pay", arguments, approver="alice", key="secret")
        assert [denied_by(pay, **arguments) for _ in range(3)] == [None, None, "pay.approval"]


def test_a_framework_still_derives_the_schema_and_runs_the_tool(guard_of):
    from anthropic import beta_tool

    def issue_refund(order_id: str, amount: float = 1) -> str:
        """Pay back."""

    guarded = beta_tool(guard_of(SKETCH).tool(issue_refund))
    assert guarded.to_dict() == beta_tool(issue_refund).to_dict()
    assert denied_by(guarded.call, {"order_id": "A"}) == "issue_refund.after"


def test_no_way_of_passing_an_argument_escapes_its_rule(guard_of):
    guard = guard_of("tools: {pay: {arguments: {amount: {maximum: 100}}}}")
    pay = partial(guard.tool, name="pay")
    assert denied_by(pay(lambda amount=500: 0)) == "pay.arguments.amount"
    assert denied_by(pay(lambda amount, /, **more: 0), 500, amount=5) == "pay.arguments.amount"
    assert denied_by(pay(lambda *args, **kwargs: 0), 500) == "pay.arguments.amount"
    assert denied_by(pay(lambda request: 0), {"amount": 500}) == "pay.arguments.amount"
    assert denied_by(pay(lambda amount=None: 0)) is denied_by(pay(lambda *args, **kwargs: 0), amount=5) is None


def test_an_approval_holds_when_a_framework_fills_in_the_defaults(guard_of):
    guard = guard_of(APPROVED)
    pay = guard.tool(lambda amount, note=None, to="bob": 0, name="pay")
    with guard.run():
        record_approval("pay", {"amount": 5}, approver="alice")
        assert [denied_by(pay, 5, None, to) for to in ("eve", "bob", "bob")] == ["pay.approval", None, "pay.approval"]


def test_an_approval_replayed_in_racing_runs_is_used_once(guard_of):
    guard, barrier = guard_of(APPROVED), threading.Barrier(8)
    [pay] = tools(guard, "pay")

    def replay(conversation):
        with guard.run(conversation):
            record_approval("pay", {}, approver="alice", approval_id="a1")
            barrier.wait(30)
            return denied_by(pay)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(replay, "abcdefgh")).count(None) == 1


def test_outside_any_run_a_repeat_cannot_be_ruled_out(guard_of):
    guard = guard_of("tools: {pay: {idempotent: false}, send: {idempotency_key: key}}")
    pay, send = tools(guard, "pay", "send")
    assert (denied_by(pay), denied_by(send, key="k")) == ("pay.idempotent", None)


def test_a_conversation_takes_its_latest_attributes(guard_of):
    guard = guard_of("tools: {pay: {conditions: {admin: \"attributes.role == 'admin'\"}}}")
    [pay], outcomes = tools(guard, "pay"), []
    for attributes in ({"role": "admin"}, None, {"role": "guest"}):
        with guard.run("c", attributes=attributes):
            outcomes.append(denied_by(pay))
    assert outcomes == [None, None, "pay.conditions.admin"]


def test_a_denial_puts_no_secret_in_the_span_or_the_error(guard_of):
    guard, (tracer, exporter) = guard_of("tools: {pay: {arguments: {card: {enum: [saved]}}}}"), tracing()
    [pay], card = tools(guard, "pay"), "4111111111111111"
    with pytest.raises(PolicyDenied, match=r"\[card\]"), tracer.start_as_current_span("tool"):
        pay(card=card)
    assert card not in exporter.get_finished_spans()[0].to_json()


def test_it_fails_closed(guard_of, tmp_path):
    (tmp_path / "checks.py").write_text("def broken(call, history):\n    raise KeyError('secret')")
    guard, endless = guard_of("tools: {a: {python: [checks.py:broken]}}"), []
    a, b = tools(guard, "a", "b")
    endless.append(endless)
    assert (denied_by(a), denied_by(b, value=endless)) == ("a.python.broken", "guard")


def test_dropping_a_run_for_memory_never_lets_a_write_through(guard_of):
    guard = guard_of("tools: {pay: {effect: write}}", max_chars=20_000)
    pay, read = tools(guard, "pay", "get_order")
    with guard.run("harmless"):
        read()
    with guard.run("cancelled"):
        record_cancellation()
        assert denied_by(pay) == "cancellation"
    for number in range(50):
        with guard.run(str(number)):
            pay()
    with guard.run("cancelled"):
        assert (denied_by(pay), denied_by(read)) == ("guard.memory", None)
    with guard.run("harmless"):
        assert denied_by(pay) is None


def test_a_dropped_run_is_not_taken_to_have_made_no_calls(guard_of):
    rules = """{mail: {conditions: {no_secret: "!called('get_secret')"}}, ping: {idempotent: false}}"""
    guard = guard_of(f"tools: {rules}", max_chars=20_000)
    mail, get_secret, ping = tools(guard, "mail", "get_secret", "ping")
    for name, call in [("reader", get_secret), ("pinger", ping), *((str(number), ping) for number in range(50))]:
        with guard.run(name):
            call()
    with guard.run("reader"):
        assert denied_by(mail) == "mail.conditions.no_secret"
    with guard.run("pinger"):
        assert denied_by(ping) == "guard.memory"


def test_depth_schema_and_tenant_are_enforced(guard_of):
    guard = guard_of("max_depth: 2\ntenant: {key: org, equals: attributes.org}\ntools: {nest: {}}")

    @guard.tool(schema={"properties": {"levels": {"type": "integer"}}, "additionalProperties": False}, ignore=["ctx"])
    def nest(ctx, levels):
        return levels > 1 and nest(ctx, levels - 1)

    [read] = tools(guard, "read")
    with guard.run(attributes={"org": "a"}):
        assert [denied_by(nest, object(), levels) for levels in (2, 3, "2")] == [None, "max_depth", "schema"]
        assert [denied_by(read, org=org) for org in "ab"] == [None, "tenant"]


RANDOM_POLICY = """
allowed: [lookup, login, pay, wipe]
tools:
  wipe: {forbidden: true}
  lookup: {after: [login]}
  pay:
    effect: write
    after: [lookup]
    arguments: {amount: {maximum: 100}}
    conditions:
      total: "args.amount <= result('lookup', {order: args.order}).total"
    approval: {by: [alice], when: "args.amount > `10`"}
    idempotent: false
"""
ARGUMENTS = st.fixed_dictionaries({"order": st.sampled_from("AAB"), "amount": st.sampled_from([5, 20, 20, 60, 200])})
CALLS = st.tuples(
    st.sampled_from(["pay"] * 5 + ["lookup", "lookup", "login", "wipe", "other"]),
    ARGUMENTS,
    st.sampled_from(["ok"] * 4 + ["raise", "error text"]),
)
NOTES = st.tuples(st.sampled_from(["alice"] * 6 + ["bob", "expired", "state", "cancel"]), ARGUMENTS, st.none())
OPENINGS = st.sampled_from([[], *[[("login", {}, "ok"), ("lookup", {"order": "A"}, "ok")]] * 3])


def play(guard, actions):
    """Run the actions under the guard. Gives the trace, and the rule that denied each call or None."""
    (tracer, exporter), denials = tracing(), []
    with tracer.start_as_current_span("invoke_agent", attributes={"gen_ai.operation.name": "invoke_agent"}):
        for name, arguments, ending in actions:
            if ending:
                denials.append(call_in_span(guard, tracer, name, arguments, ending))
            elif name == "cancel":
                record_cancellation()
            elif name == "state":
                record_state(arguments)
            else:
                expiry = 1 if name == "expired" else None
                record_approval("pay", arguments, approver="bob" if name == "bob" else "alice", expires_at=expiry)
    return [as_span(span) for span in exporter.get_finished_spans()], denials


def call_in_span(guard, tracer, name, arguments, ending):
    def effect(**_):
        if ending == "raise":
            raise OSError("down")
        return {"total": 50} if ending == "ok" else "Error: not found"

    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.arguments": json.dumps(arguments),
    }
    try:
        with suppress(OSError), tracer.start_as_current_span(f"execute_tool {name}", attributes=attributes) as span:
            result = guard.tool(effect, name=name)(**arguments)
            span.set_attribute("gen_ai.tool.call.result", result if isinstance(result, str) else json.dumps(result))
    except PolicyDenied as denial:
        return denial.rule
    return None


def as_span(span):
    return Span(
        f"{span.context.trace_id:032x}",
        f"{span.context.span_id:016x}",
        span.parent and f"{span.parent.span_id:016x}",
        span.name,
        span.start_time,
        span.end_time,
        dict(span.attributes),
        tuple(SpanEvent(event.name, event.timestamp, dict(event.attributes)) for event in span.events),
        span.status.status_code.name.lower(),
    )


@pytest.fixture(scope="module")
def random_policy(tmp_path_factory):
    return write_policy(tmp_path_factory.mktemp("policy"), RANDOM_POLICY)


@settings(phases=[Phase.generate])
@given(OPENINGS, st.lists(CALLS | NOTES, min_size=6, max_size=16), CALLS)
def test_guard_and_evaluation_agree(random_policy, opening, actions, last):
    spans, denials = play(Guard(random_policy), [*opening, *actions, last])
    [trajectory] = read_spans(spans, [], load_settings())
    as_guarded = checked(random_policy, trajectory)
    assert (as_guarded.violations, as_guarded.unchecked) == ((), ())
    blocked = [error.step_ids[0] for error in as_guarded.tool_errors if error.kind == "blocked_call"]
    assert sorted(blocked) == [step.step_id for step, rule in zip(trajectory.tool_steps, denials, strict=True) if rule]

    for step, rule in zip(trajectory.tool_steps, denials, strict=True):
        # Had this one call gone unguarded, evaluation would say of it what the guard said.
        kept = tuple(one for one in trajectory.records if (one.name, one.span_id) != (DECISION, step.span_id))
        steps = tuple(replace(one, paused=False) if one is step else one for one in trajectory.steps)
        found = checked(random_policy, replace(trajectory, records=kept, steps=steps))
        rules = [violation.rule for violation in found.violations if violation.step_ids[0] == step.step_id]
        rules += [entry.rule for entry in found.unchecked if step.step_id in entry.step_ids]
        assert next(iter(rules), None) == rule
