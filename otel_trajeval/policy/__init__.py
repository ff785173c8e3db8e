"""Hard checks on a run: invariants, order, approvals, state and efficiency."""
