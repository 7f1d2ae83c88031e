"""Finds, downloads and reads networks' files."""
