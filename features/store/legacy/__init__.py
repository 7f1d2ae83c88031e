"""Readers of what earlier releases stored. They are frozen."""
