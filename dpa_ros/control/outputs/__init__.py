"""One output for each kind of controller."""
