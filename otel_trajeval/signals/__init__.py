"""Deterministic evidence of trouble: rule profiles, step status, hints and detectors."""
