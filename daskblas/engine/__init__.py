"""What every algorithm shares: recipes, the graph under construction, sinks and the tile DAG."""
