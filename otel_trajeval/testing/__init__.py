"""The pytest plugin, whose `trajeval` fixture evaluates the runs that a test makes."""
