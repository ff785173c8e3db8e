"""Secrets and personal data replaced by stable placeholders."""
