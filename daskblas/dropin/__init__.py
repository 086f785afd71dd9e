"""Making Dask's own functions use daskblas."""
