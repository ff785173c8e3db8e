# yaml-language-server: $schema=../../docs/policy.schema.json
# The rules of τ-bench's retail shop (Yao et al., MIT licence) that need no judgement.
allowed:
  - find_user_id_by_*
  - get_*_details
  - list_all_product_types
  - cancel_pending_order
  - modify_pending_order_*
  - modify_user_address
  - return_delivered_order_items
  - exchange_delivered_order_items
  - calculate|think|transfer_to_human_agents

# A conversation serves only the customer who was identified.
tenant:
  key: user_id
  equals: result('find_user_id_by_*')

tools:
  get_user_details|get_order_details:
    after: [find_user_id_by_*]

  cancel_*|modify_*|return_*|exchange_*:
    effect: write
    after: [find_user_id_by_*]
    confirmation: true
    grounded: ["*_id", "*_ids", zip]

  # Every order tool answers with the order, so the last answer of any of them has its present status.
  "*_pending_order*":
    conditions:
      order_was_read: "called('get_order_details', {order_id: args.order_id})"
      order_is_pending: "result('*_order*', {order_id: args.order_id}).status == 'pending'"

  "*_delivered_order_items":
    conditions:
      order_was_read: "called('get_order_details', {order_id: args.order_id})"
      order_is_delivered: "result('*_order*', {order_id: args.order_id}).status == 'delivered'"

  "*_order_items":
    conditions:
      items_are_in_order: "subset(args.item_ids, result('*_order*', {order_id: args.order_id}).items[].item_id)"

  cancel_pending_order:
    arguments:
      reason: {enum: [no longer needed, ordered by mistake]}

  modify_pending_order_payment:
    conditions:
      another_method: >-
        args.payment_method_id !=
        result('get_order_details', {order_id: args.order_id}).payment_history[0].payment_method_id
    python: [tau_retail.py:gift_card_covers_order]

  modify_pending_order_items|exchange_delivered_order_items:
    python: [tau_retail.py:swaps_are_variants, tau_retail.py:gift_card_covers_difference]

  return_delivered_order_items:
    conditions:
      refund_goes_back: >-
        starts_with(args.payment_method_id, 'gift_card') || args.payment_method_id ==
        result('get_order_details', {order_id: args.order_id}).payment_history[0].payment_method_id
