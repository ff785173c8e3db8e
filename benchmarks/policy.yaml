# For the workload's agent, with the rules that look back over a run. A long run breaks several many times.
allowed: [lookup_order, search_articles, get_*, list_shipments]
citations: {}
required: [lookup_order]

tools:
  "*":
    arguments:
      query: {type: string, maxLength: 40}
  list_shipments:
    effect: write
    after: [lookup_order]
    confirmation: true
    grounded: [query]
    idempotent: false
    conditions:
      was_shipped: "result('lookup_order').results[0].state == 'shipped'"
