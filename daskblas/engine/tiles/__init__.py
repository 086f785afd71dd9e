"""The tile store and the tile DAG of the factorisations."""
