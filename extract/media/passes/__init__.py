"""Serves the frames of many segments, or of a fixed rate, in bounded pieces."""
