"""What containers and picture formats hold, and whether a file is whole."""
