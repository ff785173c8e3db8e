"""Numbers and times as people read them."""

import time

from otel_trajeval.reports.statistics import Estimate


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}".replace(".0%", "%")


def percent_range(share: Estimate) -> str:
    return f"{percent(share.value)} (95% CI {percent(share.low)} to {percent(share.high)})"


def points(change: Estimate) -> str:
    return f"{change.value * 100:+.1f} points (95% CI {change.low * 100:+.1f} to {change.high * 100:+.1f})"


def figure(number: float, *, signed: bool = False) -> str:
    """Three significant digits, and never an exponent."""
    text = f"{number:,.0f}" if abs(number) >= 100 else f"{float(f'{number:.3g}'):f}".rstrip("0").rstrip(".")
    return f"+{text}" if signed and number > 0 else text


def moment(time_ns: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(time_ns // 10**9))
