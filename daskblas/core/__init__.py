"""Boxes, grids, machines, costs and meters. Nothing here knows Dask or a store."""
