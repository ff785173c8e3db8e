"""Measuring a judge against labelled runs."""
