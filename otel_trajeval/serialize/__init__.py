"""A trajectory as text within a fixed budget."""
