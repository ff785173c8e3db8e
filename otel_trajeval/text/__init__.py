"""Text and JSON primitives that every stage shares."""
