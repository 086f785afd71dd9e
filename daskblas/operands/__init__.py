"""A dask array as something that a task can read by region."""
