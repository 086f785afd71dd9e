"""One folder for each algorithm, with its plan, its graph and its tasks. One may use another."""
