"""A run's observations as numbered steps.

`sequence` builds `drafts` of the steps. It takes the request from the first prompt (`opening`), what each later prompt
adds (`history`), and each tool's span (`pairing`, `tool_calls`). `numbering` then makes them Steps.
"""
