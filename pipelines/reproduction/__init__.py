"""`reproduce`: from a downloaded dataset to a paper's tables."""
