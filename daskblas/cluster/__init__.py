"""What the workers offer, the tags on tasks, and running a graph."""
