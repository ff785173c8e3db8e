"""Summaries, comparisons, calibrations and rule coverage, laid out for people and for other tools."""
