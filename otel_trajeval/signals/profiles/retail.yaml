description: Support agents that look up, change, return and refund orders.
extends: default

rules:
  - id: wrong_order_state
    description: The order's state does not allow the action.
    priority: 70
    max_length: 400
    patterns:
      - '\bnon-(pending|delivered) order cannot be'
      - '\A[^\n{]*order\b.*\b(already (been )?(shipped|cancell?ed|refunded|returned)|(is )?not eligible for|can no longer be)'
      - '\A[^\n{]*(return window (has )?(closed|expired)|订单(已发货|已取消|状态).*(无法|不能|不允许))'
    exclude_names: policy|faq|search
    status: error
    categories: invalid_invocation

  - id: payment_refused
    description: The payment method cannot cover the charge.
    priority: 70
    max_length: 400
    patterns: '\A[^\n{]*(insufficient (\w+ ){0,2}(balance|funds)|(card|payment) (was )?declined|payment method not found|余额不足)'
    exclude_names: policy|faq|search
    status: error
    categories: invalid_invocation

  - id: item_unavailable
    description: The item that was asked for cannot be had.
    priority: 70
    max_length: 400
    names: exchange|modify|add|place|checkout|reserve
    patterns: '\A[^\n{]*(not found or available|out of stock|库存不足)'
    status: error
    categories: misread_output

  - id: unknown_customer
    description: The customer's details matched no account. They usually try again, so it is no error of the agent's.
    priority: 70
    max_length: 200
    patterns: '\A\W*(error\W+)?(user|customer|account) not found'
    status: warning

  - id: handed_to_human
    description: The agent passed the case to a person.
    priority: 10
    names: (transfer|escalate)_to_human
    patterns: '\S'
    status: warning
