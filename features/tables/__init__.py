"""Reads tables about videos, as people, spreadsheets and benchmarks really save them."""
