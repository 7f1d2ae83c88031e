"""Runs stages on a device: decoding ahead, batches across items, and each speed-up checked."""
