description: Agents that browse and search the web, alone or in a Magentic-One team.
extends: default

rules:
  - id: browser_error
    description: The browser showed its own error page.
    scope: [tool, agent]
    patterns:
      - 'chrome-error://|\b(net::)?ERR_(NAME_NOT_RESOLVED|CONNECTION_\w+|TIMED_OUT|HTTP2_PROTOCOL_ERROR|CERT_\w+)'
      - '^\W*this site can.t be reached'
    max_length: 4000
    status: warning
    categories: system_failure

  - id: paywall
    description: The content is behind a subscription or a login.
    scope: [tool, agent]
    patterns:
      - '^\W*(subscribe|sign in|log in|register) to (continue reading|read (the|this) (full )?(article|story))'
      - '^\W*(this (article|content) is (only )?(available to|for) subscribers|you.ve reached your (free )?article limit)'
    status: warning
    categories: guardrail

  - id: empty_search
    description: A search engine found nothing.
    scope: [tool, agent]
    patterns: '^\W*(there are no results for|your search\b.*did not match any|no results found for)'
    status: warning

  - id: empty_page
    description: Magentic-One's surfers had nothing to read.
    scope: agent
    patterns: '\A(nothing to summarize|address: about:blank)'
    status: warning

  - id: replanning
    description: Magentic-One's orchestrator found that it had stalled. This marks a symptom, so it has no category.
    scope: llm
    patterns: '\AStalled\.+ Replanning'
    status: warning
