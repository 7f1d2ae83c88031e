"""Models that put a video into words: what it shows, and what is said in it."""
