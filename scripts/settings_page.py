"""Write docs/configuration.md from the settings' own descriptions. A test holds the page to this output."""

import json
from pathlib import Path

from otel_trajeval.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"
INTRODUCTION = """\
# Configuration

A setting is taken from the first of these that has it:

1. a flag, `--set key=value`, or an argument of `TrajectoryProcessor`;
2. a variable, such as `TRAJEVAL_MAX_USD_PER_DAY` for `max_usd_per_day`, with lists and maps written as JSON;
3. the file that `--config` or `TRAJEVAL_CONFIG` names, or else `trajeval.yaml` in the working directory.

Paths in the file are relative to the file. An unknown key or variable stops start-up, and the error names the nearest
known one. The standard `OTEL_EXPORTER_OTLP_*` variables apply to whatever is sent.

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

Any setting under Evaluation can differ by service. The limits under Spend are on all services together.
"""


def shown(default):
    if default is None or default in ({}, (), []):
        return ""
    if isinstance(default, int | float) and not isinstance(default, bool):
        return f"`{default:g}`" if default % 1 else f"`{int(default)}`"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def page():
    sections, listed = [INTRODUCTION], set()
    for group in Settings.__bases__:
        rows = [
            f"| `{name}` | {shown(field.get_default(call_default_factory=True))} | {field.description} |\n"
            for name, field in group.model_fields.items()
            if name not in listed
        ]
        listed.update(group.model_fields)
        sections.append(f"## {group.__doc__}\n\n| Setting | Default | Meaning |\n| --- | --- | --- |\n{''.join(rows)}")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
