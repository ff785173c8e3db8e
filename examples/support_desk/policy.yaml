# yaml-language-server: $schema=../../docs/policy.schema.json
tools:
  issue_refund:
    effect: write
    after: [lookup_order]
    conditions:
      within_paid: "args.amount <= result('lookup_order', {order_id: args.order_id}).paid"
