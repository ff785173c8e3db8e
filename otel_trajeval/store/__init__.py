"""Verdicts, evidence and labels in SQLite."""
