"""Networks that see several frames at once."""
