"""One matrix times one vector after another."""
