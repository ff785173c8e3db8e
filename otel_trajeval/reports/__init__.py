"""Verdicts made readable: timelines, summaries, comparison, calibration and HTML."""
