"""Encoders and parsers of questions."""
