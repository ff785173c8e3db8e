"""Summaries, comparisons and calibrations laid out for people and for other tools."""
