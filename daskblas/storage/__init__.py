"""Zarr on disk and on S3: regions, prefetch, whole-object writes, resume."""
