"""From a closed trace to a verdict in the outbox: the CPU's half in worker processes, the model's on threads."""
