"""Detectors, and the features of the objects that they find."""
