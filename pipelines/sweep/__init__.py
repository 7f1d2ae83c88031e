"""`sweep`: a grid of runs, from its file to its table."""
