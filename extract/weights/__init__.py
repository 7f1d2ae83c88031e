"""Moved to `features.weights`."""
