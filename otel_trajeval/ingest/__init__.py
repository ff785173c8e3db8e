"""Spans, chat logs and files read into trajectories.

Spans become a trajectory down this list, and each part imports only those above it.

- `content`: what providers and frameworks write (messages, tool calls, results, definitions), in one form.
- `dialects`: what one span is, and where its content lies, in each telemetry convention.
- `survey`: the little that is needed of a span as it arrives.
- `observations`: a trace's spans in order, as one observation for each call or agent, however many recorded it.
- `steps`: the observations as a sequence of steps, with what only a prompt's history shows.
- `runs`: the steps and the facts about the whole run as a Trajectory. `runs/run.py` shows the stages in order.
- `chat_logs`: lists of messages, which need no spans.
- `files`: every file format, read into spans or chat logs and then into runs.
"""
