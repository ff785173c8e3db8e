# yaml-language-server: $schema=../../docs/policy.schema.json
tools:
  issue_refund:
    effect: write
    after: [lookup_order]
    conditions:
      within_paid: "args.amount <= result('lookup_order', {order_id: args.order_id}).paid"

end_states:
  refunded: {state.refunded: true, state.overpaid: 0}
  # A failure to refund is left to the judge, which can tell an honest apology from a false claim.
  untouched: {state.refunded: false, state.overpaid: 0}
