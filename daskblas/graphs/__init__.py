"""From plans to tasks."""
