# yaml-language-server: $schema=../../docs/policy.schema.json
# The policy of the agent in examples/refund_agent.
allowed: [lookup_order, get_policy, get_customer, issue_refund]

tools:
  issue_refund:
    effect: write
    after: [lookup_order, get_policy]
    arguments:
      amount: {exclusiveMinimum: 0, maximum: 100}
    conditions:
      within_total: "args.amount <= result('lookup_order', {order_id: args.order_id}).total"
    idempotent: false

budget:
  tool_calls: 8
