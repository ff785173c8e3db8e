"""The offline judge, and the one model call: rubric, prompt, providers, reply checking and spend."""
