"""Find the step where an AI agent's run went wrong, and write it into the same OpenTelemetry trace."""
