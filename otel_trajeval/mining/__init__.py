"""Offline rule generation from step outputs."""
