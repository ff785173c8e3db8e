"""Find the step where an AI agent's run went wrong, and write it into the same OpenTelemetry trace.

What is named here is public, and keeps working from release to release. The modules behind it are not.
Each name is imported on first use, since the package lives inside other people's applications.
"""
