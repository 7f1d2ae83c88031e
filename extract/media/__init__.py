"""Reads pictures and sound from media files. Imports without torch."""
