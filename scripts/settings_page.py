"""Write docs/configuration.md from the settings' own descriptions. A test holds the page to this output."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from otel_trajeval.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"
INTRODUCTION = """\
# Configuration

A setting comes from the first of these that has it:

1. A flag, `--set key=value`, or a keyword argument of `evaluate`, `Evaluator` or `TrajectoryProcessor`.
2. An environment variable, such as `TRAJEVAL_MAX_USD_PER_DAY`. Write a map as JSON, and a list as JSON or with commas.
3. The file named by `--config` or `TRAJEVAL_CONFIG`, or else `trajeval.yaml` in the working directory.

```yaml
# trajeval.yaml
judge: anthropic:claude-sonnet-5-5
sampling: suspicious
max_usd_per_day: 20
services:
  refund-agent:
    policy: examples/policies/refund.yaml
    sampling: all
```

Paths are relative to the file, and an unknown key or variable is an error. The standard `OTEL_EXPORTER_OTLP_*`
variables also apply, but their headers go only to the endpoint that they name.

Any setting under Evaluation can differ by service. A service's own value wins even over a flag, unless you add
`--set 'services={}'`. The spend caps cover all services together.

Set `judge_url`, `judge_api_key` and `judge_headers` in the same place as their `judge`. They are never given to a
judge of another provider, and if you override the address you must set its key and headers again. When it is unclear
which judge they belong to, start-up stops with an error.
"""


def shown(default):
    if default is None or default in ({}, (), []):
        return ""
    if isinstance(default, int | float) and not isinstance(default, bool):
        return f"`{default:g}`" if default % 1 else f"`{int(default)}`"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for part in get_args(annotation) for choice in choices(part))


def meaning(field):
    listed = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
    is_one_value = isinstance(field.default, str | None)
    return f"{field.description} One of {listed}." if listed and is_one_value else field.description


def page():
    sections, listed = [INTRODUCTION], set()
    for group in Settings.__bases__:
        rows = [
            f"| `{name}` | {shown(field.get_default(call_default_factory=True))} | {meaning(field)} |\n"
            for name, field in group.model_fields.items()
            if name not in listed
        ]
        listed.update(group.model_fields)
        sections.append(f"## {group.__doc__}\n\n| Setting | Default | Meaning |\n| --- | --- | --- |\n{''.join(rows)}")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
