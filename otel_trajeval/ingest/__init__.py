"""Spans, chat logs and files read into trajectories."""
