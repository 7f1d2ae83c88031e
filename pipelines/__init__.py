"""What the commands do: they join sources, extractors, the store and the trainers."""
