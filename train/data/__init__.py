"""From a stored dataset to splits and batches."""
