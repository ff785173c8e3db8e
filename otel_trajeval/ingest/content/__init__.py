"""Messages, tool calls, results and definitions in one form, whoever wrote them. Nothing here knows of spans."""
