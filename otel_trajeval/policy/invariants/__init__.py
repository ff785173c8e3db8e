"""One module for each kind of rule. A check returns None or a Breach, or raises CannotCheck."""
