"""The policy enforced inside the live agent, and the helpers that record approvals and state for it."""
